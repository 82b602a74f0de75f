"""The kinds of hardware that Draftlane tells apart."""

from enum import StrEnum


class Hardware(StrEnum):
    MI300X = "mi300x"
    MI355X = "mi355x"
    CUDA = "cuda"
    CPU = "cpu"
