"""Opens a spec's data files. This is the one place where a job of text becomes a job with images."""

from orchestrator.dataprep.image_detection import with_images
from workers.data.sources import Source, find_sources
from workers.errors import InputError
from workers.spec import Spec


def resolve_sources(spec: Spec) -> tuple[Spec, list[Source]]:
    """Returns the spec, with a `vision` section if it reads images, and its data files."""
    return with_images(spec, find_sources(spec.data, spec.dataset_type))


def resolve_run_sources(spec: Spec) -> tuple[Spec, list[Source]]:
    """Resolves the sources, and refuses plain text where a run would need prompts to generate from."""
    spec, sources = resolve_sources(spec)
    plain = [source for source in sources if source.is_plain_text]
    evaluated = [source for source in plain if source.held_out == bool(spec.data.eval)]
    cause = "is plain text, with no prompts to answer"
    if spec.eval.metrics and evaluated:
        raise InputError(f"eval.metrics: {evaluated[0].path} {cause}. Remove them.")
    if spec.objective.rewards and plain:
        raise InputError(f"objective.self_critical: {plain[0].path} {cause}. Remove one.")
    return spec, sources
