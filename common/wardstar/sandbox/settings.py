"""The `sandbox` section of a node's or a hub's configuration."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from wardstar.document import Section
from wardstar.sandbox.handle import Runner
from wardstar.sandbox.limits import MAX_SECONDS, Limits
lazy from wardstar.sandbox.container import ContainerRunner
lazy from wardstar.sandbox.process import ProcessRunner


class SandboxSettings(Section):
    """The isolation mechanism and resource limits for users' code."""

    runner: Literal["process", "container"] = Field(default="process", description="Landlock and seccomp, or Docker.")
    image: str | None = Field(default=None, min_length=1, description="The approved image, for `container`.")
    seconds: float = Field(default=Limits.seconds, gt=0, le=MAX_SECONDS, description="Wall time for a call.")
    memory_mib: int = Field(
        default=Limits.memory_mib,
        ge=64,
        le=1 << 24,
        description="The limit for all its processes, and for its scratch files.",
    )
    gpu: bool = Field(default=True, description="Whether training code may use NVIDIA GPUs, and so reach their driver.")

    @model_validator(mode="after")
    def _validate_image(self) -> Self:
        if self.runner == "container" and self.image is None:
            raise ValueError("`runner: container` needs `image`; name an image that has wardstar installed")
        if self.runner == "process" and self.image is not None:
            raise ValueError("`image` is used only with `runner: container`; add that, or remove `image`")
        return self

    def build_runner(self, *, for_training: bool = False) -> Runner:
        """Return the configured runner.

        It has GPU access only if `for_training` and `gpu` are set and a GPU is present.
        """
        gpu = for_training and self.gpu and Path("/dev/nvidiactl").exists()
        limits = Limits(self.seconds, self.memory_mib)
        if self.image is not None:
            return ContainerRunner(self.image, limits, gpu)
        return ProcessRunner(limits, gpu)
