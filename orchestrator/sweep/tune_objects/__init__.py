"""The user's own Ray Tune searcher, scheduler and callbacks.

They are not given to the `Tuner`, whose trials are only stretches of ours and end with the process. `Relay`
calls them as Tune would, from the journal, so a resumed sweep can tell them all that has happened.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from orchestrator.run_folder.folder import read_identity
from orchestrator.sweep.tune_objects.binding import binding_of, class_name
from workers.errors import InputError
from workers.sections.sweep import TUNE, Params, is_tune_object
from workers.spec import Spec
from workers.storage import Folder

_SPEC_KEYS = {"search_alg": "search", "scheduler": "scheduler"}  # in `sweep`, by argument


@dataclass(frozen=True)
class TuneObjects:
    search_alg: Any = None
    scheduler: Any = None
    callbacks: tuple[Any, ...] = ()

    @classmethod
    def checked(cls, search_alg: Any, scheduler: Any, callbacks: Any) -> "TuneObjects":
        listed = callbacks if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
        if objects := cls(search_alg, scheduler, tuple(listed)):
            from orchestrator.sweep.tune_objects.checks import check_kinds  # imports Ray

            check_kinds(search_alg, scheduler, objects.callbacks)
        return objects

    def __bool__(self) -> bool:
        return bool(self._deciding or self.callbacks)

    @property
    def _deciding(self) -> dict[str, Any]:
        return {name: given for name in _SPEC_KEYS if (given := getattr(self, name)) is not None}

    @property
    def spec_keys(self) -> Params:
        """Names their classes in the spec, so that a run with others, or with none, is another run."""
        return {
            f"sweep.{_SPEC_KEYS[name]}": TUNE + class_name(given) for name, given in self._deciding.items()
        }

    def set_up(self, spec: Spec) -> Spec:
        """Gives them the spec's space, metric and mode, and returns the spec as they will search it."""
        if not self._deciding:
            return spec
        from orchestrator.sweep.tune_objects.properties import set_up_scheduler, set_up_searcher

        assert spec.sweep
        spec = spec.with_params({"sweep.search": spec.sweep.search})  # so a stored default cannot replace it
        if self.scheduler is not None:
            set_up_scheduler(self.scheduler, spec)
        if self.search_alg is not None and not set_up_searcher(self.search_alg, spec):
            return spec.with_params({"sweep.space": {}}) if "sweep.space" in spec.defaults else spec
        return spec

    def refusal(self, spec: Spec, folder: Folder) -> InputError | None:
        """Says why the run in this folder could not go on with these objects."""
        for name, key in _SPEC_KEYS.items():
            value, given = getattr(spec.sweep, key, None), getattr(self, name)
            if given is None and is_tune_object(value):
                call = f"orchestrator.run(spec, {name}={str(value).removeprefix(TUNE)}(…))"
                return InputError(f"sweep.{key} is {value}, which only Python can give. Call {call}.")
            if given is not None and (binding := binding_of(given)) and binding.run:
                identity = read_identity(folder)
                if not identity or identity.id != binding.run:
                    cause = f"this {class_name(given)} has another run's results"
                    return InputError(f"{name}: {cause}. Make a new one for each run.")
        return None
