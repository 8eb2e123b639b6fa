// Lists the visible texts whose WCAG contrast is too low, and those that are cut off at the side.
(leastContrast) => {
  for (const animation of document.getAnimations()) {
    if (animation.effect.getComputedTiming().endTime !== Infinity) animation.finish();
  }
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const rgba = (colour) => {  // the canvas reads every notation of CSS
    canvas.clearRect(0, 0, 1, 1);
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    return [...canvas.getImageData(0, 0, 1, 1).data].map((channel) => channel / 255);
  };
  const ancestry = (element) => (element ? [element, ...ancestry(element.parentElement)] : []);
  const premultiplied = ([r, g, b, a]) => [r * a, g * a, b * a, a];
  const over = (top, bottom) => top.map((channel, i) => channel + bottom[i] * (1 - top[3]));
  const onScreen = (colour, element) => {
    let pixel = premultiplied(rgba(colour));
    for (const style of ancestry(element).map((holder) => getComputedStyle(holder))) {
      pixel = over(pixel, premultiplied(rgba(style.backgroundColor))).map((channel) => channel * style.opacity);
    }
    return over(pixel, [1, 1, 1, 1]);
  };
  const luminance = (pixel) => {
    const [r, g, b] = pixel.map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };
  const isShown = (element) =>
    element.checkVisibility({ opacityProperty: true, visibilityProperty: true }) &&
    !ancestry(element).some((holder) => {  // what is there for screen readers only is clipped to a pixel
      const box = holder.getBoundingClientRect();
      return getComputedStyle(holder).overflowX !== "visible" && Math.min(box.width, box.height) <= 1;
    });

  const texts = [];
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode, element = node.parentElement, range = document.createRange();
    if (!node.data.trim() || element.tagName === "TEXTAREA") continue;
    range.setStart(node, node.data.search(/\S/));
    range.setEnd(node, node.data.trimEnd().length);
    const style = getComputedStyle(element);
    const colour = element instanceof SVGElement ? style.fill : style.color;
    texts.push({ text: node.data, element, colour, box: range.getBoundingClientRect(), holders: ancestry(element) });
  }
  for (const element of document.querySelectorAll("textarea, input:not([type=checkbox], [type=radio], [type=file])")) {
    const colour = getComputedStyle(element, element.value ? null : "::placeholder").color;
    const box = element.getBoundingClientRect(), holders = ancestry(element.parentElement);
    texts.push({ text: element.value || element.placeholder, element, colour, box, holders });
  }

  const faults = [], page = document.documentElement;
  if (page.scrollWidth > page.clientWidth) faults.push("the page scrolls sideways");
  for (const { text, element, colour, box, holders } of texts) {
    if (!text || !box.width || !isShown(element)) continue;
    const name = JSON.stringify(text.trim().slice(0, 40));
    const levels = [colour, "transparent"].map((top) => luminance(onScreen(top, element)) + 0.05);
    const contrast = Math.max(...levels) / Math.min(...levels);
    if (contrast < leastContrast) faults.push(`${name} has a contrast of ${contrast.toFixed(2)}`);
    const frames = holders.filter((holder) => holder === page || getComputedStyle(holder).overflowX !== "visible");
    const edges = frames.map((frame) => frame.getBoundingClientRect());
    // A space that ends a wrapped line may hang over the edge.
    const slack = getComputedStyle(element).whiteSpace === "pre-wrap" ? 8 : 1;
    if (edges.some((edge) => box.left < edge.left - 1 || box.right > edge.right + slack)) faults.push(`${name} is cut off`);
  }
  return [...new Set(faults)];
}
