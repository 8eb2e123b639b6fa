"""What `benchmark` measures."""

from dataclasses import dataclass

from orchestrator.inference.reports.base import Report, Rows, aligned, describe_rows, left_out_lines


@dataclass(frozen=True, repr=False)
class Benchmark(Report):
    """A model's perplexity, throughput and peak memory. What was not measured is None."""

    name: str
    device: str
    dtype: str
    batch_size: int
    length: int
    perplexity: float | None = None
    loss: float | None = None
    data: Rows | None = None
    training_tokens_per_second: float | None = None
    generation_tokens_per_second: float | None = None
    training_peak_bytes: int | None = None
    generation_peak_bytes: int | None = None

    def _lines(self) -> list[str]:
        rates = {"training": self.training_tokens_per_second, "generation": self.generation_tokens_per_second}
        peaks = {"training": self.training_peak_bytes, "generation": self.generation_peak_bytes}
        table = [[name, f"{rate:,.0f} tokens/s"] for name, rate in rates.items() if rate]
        table += [[f"peak memory, {name}", f"{peak / 1e9:,.2f} GB"] for name, peak in peaks.items() if peak]
        title = f"{self.name}, in {self.dtype} on {self.device}"
        if table:
            title += f": batches of {self.batch_size:,} × {self.length:,} tokens"
        notes = []
        if self.data:
            table.insert(0, ["perplexity", f"{self.perplexity:,.4f} on {describe_rows(self.data)}"])
            notes = left_out_lines(self.data)
        elif len(table) == len(rates) + len(peaks):
            notes = ["For the perplexity, name a file with --data."]
        return [title, "", *aligned(table), *(["", *notes] if notes else [])]
