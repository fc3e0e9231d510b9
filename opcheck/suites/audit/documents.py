"""What the JSON and YAML files of problems and solutions must hold. A damaged one gets a message that names it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, Field, ValidationError, model_validator

from opcheck.errors import UsageError
from opcheck.suites.audit.files import read_json
from opcheck.suites.audit.formats.definitions import workload_files, workload_lines
from opcheck.support.text import shown_path

Dtype = Annotated[
    str, Field(pattern=r"^(float(64|32|16|8_e4m3fn|8_e5m2|4_e2m1(fn_x2)?)|bfloat16|u?int(8|16|32|64)|bool)$")
]


class Source(BaseModel):
    path: str
    content: str | None = None


class BuildSpec(BaseModel):
    entry_point: Annotated[str, Field(pattern=r".+::.+")]
    language: str | None = None
    languages: list[str] | None = None

    @model_validator(mode="after")
    def has_a_language(self) -> BuildSpec:
        if not (self.language or self.languages):
            raise ValueError("it names no language")
        return self


class Solution(BaseModel):
    name: Annotated[str, Field(min_length=1)]
    definition: str
    spec: BuildSpec
    sources: Annotated[list[Source], Field(min_length=1)]


class Axis(BaseModel):
    type: Literal["const", "var", "expr"]


class TensorSpec(BaseModel):
    shape: list[str | int] | None
    dtype: Dtype


class Definition(BaseModel):
    name: str
    axes: dict[str, Axis]
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    reference: str


class InputSource(BaseModel):
    type: Literal["random", "scalar", "safetensors", "custom"]


class Workload(BaseModel):
    axes: dict[str, Annotated[int, Field(ge=0, strict=True)]]
    inputs: dict[str, InputSource] = {}


class TaskFile(BaseModel):
    name: str
    source: Annotated[str, Field(min_length=1)]


class Task(BaseModel):
    files: list[TaskFile] | None = None
    tests: Annotated[list[dict[str, Any]], Field(min_length=1)]
    benchmarks: list[dict[str, Any]] | None = None


def solution_in(path: Path) -> Solution:
    return _valid(Solution, shown_path(path), lambda: read_json(path))


def require_a_task(path: Path) -> None:
    _valid(Task, shown_path(path), lambda: yaml.safe_load(path.read_bytes()))


def require_a_definition(path: Path) -> None:
    """With at least one workload."""
    definition, count = _valid(Definition, shown_path(path), lambda: read_json(path)), 0
    variables = {name for name, axis in definition.axes.items() if axis.type == "var"}
    for file in workload_files(path):
        for number, line in _read(shown_path(file), lambda: workload_lines(file)).items():  # noqa: B023
            place = f"{shown_path(file)}, line {number},"
            record = _read(place, lambda: dict(json.loads(line)))  # noqa: B023
            if record.get("definition", definition.name) == definition.name:
                workload = _valid(Workload, place, lambda: record.get("workload", record))  # noqa: B023
                if missing := variables - workload.axes.keys():
                    raise UsageError(f"{place} gives no value for the axis {min(missing)}")
                count += 1
    if not count:
        raise UsageError(f"{shown_path(path)} has no workload")


def _read(place: str, read: Any) -> Any:
    try:
        return read()
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise UsageError(f"{place} cannot be read: {' '.join(str(error).split())}") from None


def _valid(model: Any, place: str, read: Any) -> Any:
    try:
        return model.model_validate(_read(place, read))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise UsageError(
            f"{place} is no {model.__name__.lower()}: {where + ': ' if where else ''}{problem['msg']}"
        ) from None
