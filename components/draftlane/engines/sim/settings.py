"""The flags of the simulated engine, which take the place of vLLM's."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FilePath,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from draftlane.cluster.inputs import ImageSupport
from draftlane.errors import UsageError
from draftlane.planning.flags import Flags

_MAX_IMAGES = 8


class SimSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    sim_acceptance: Annotated[float, Field(ge=0, le=1)] = 0.7
    """The chance that a draft token is right, given that those before it were."""
    sim_acceptance_file: FilePath | None = None
    """Holds that chance instead, so that it can change while the engine runs."""
    sim_accepted: tuple[NonNegativeInt, ...] = ()
    """In place of chance: how many tokens each request accepts at each step, round and round."""
    sim_step_ms: NonNegativeFloat = 10.0
    sim_token_ms: NonNegativeFloat = 0.05
    """What each token that a step verifies adds to it."""
    sim_prefill_ms: NonNegativeFloat = 0.0
    """And each token of a prompt, unless its KV comes from a prefill worker."""
    sim_image_tokens: NonNegativeInt = 0
    """How many an image takes. At 0 the engine takes no images."""
    allowed_media_domains: tuple[str, ...] = ()
    allowed_local_media_path: str = ""
    max_model_len: PositiveInt = 8192
    max_num_seqs: PositiveInt = 1024
    kv_cache_dtype: str = "auto"
    otlp_traces_endpoint: str = ""
    """For the frontend of the same launch. This engine adds no span."""

    def acceptance_now(self) -> float:
        if self.sim_acceptance_file is None:
            return self.sim_acceptance
        return float(self.sim_acceptance_file.read_text() or self.sim_acceptance)

    def image_support(self) -> ImageSupport | None:
        if not self.sim_image_tokens:
            return None
        processing = str(self.sim_image_tokens)
        return ImageSupport(
            _MAX_IMAGES, "<image>", processing, self.allowed_media_domains, self.allowed_local_media_path
        )

    @classmethod
    def from_flags(cls, flags: Flags) -> Self:
        given: dict[str, Any] = {}
        for flag in flags:
            name = flag.name.replace("-", "_")
            if name not in cls.model_fields:
                known = ", ".join(map(_flag, cls.model_fields))
                raise UsageError(f"The simulated engine does not take {flag.spelling}. It takes {known}.")
            given[name] = flag.values if name == "allowed_media_domains" else flag.text
        if "sim_accepted" in given:
            given["sim_accepted"] = given["sim_accepted"].split(",")
        try:
            return cls(**given)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UsageError(f"{_flag(str(problem['loc'][0]))}: {problem['msg']}.") from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
