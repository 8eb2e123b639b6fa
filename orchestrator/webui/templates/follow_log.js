// Keeps the log at its end, unless the reader has scrolled up. Gradio's autoscroll misses a hidden tab's log.
{
  let run, top = 0, follows = true;
  const follow = () => {
    const log = document.querySelector("#log textarea");
    if (!log?.clientHeight) return void (top = 0);
    const shown = document.querySelector(".run-name")?.dataset.run;
    if (shown !== run || log.scrollHeight - log.clientHeight - log.scrollTop < 4) follows = true;
    else if (log.scrollTop < top) follows = false;
    if (follows) log.scrollTop = log.scrollHeight;
    [run, top] = [shown, log.scrollTop];
  };
  setInterval(follow, 100);
  document.addEventListener("scroll", follow, true);
}
