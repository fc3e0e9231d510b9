"""What users may write in `[tool.opcheck]`, in a marker or in an option. Each description completes "must be"."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Annotated, Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from opcheck.errors import UsageError, require_known, unknown
from opcheck.model.scope import Scope
from opcheck.project.efforts import EFFORTS

# A project's own checks may not be imported yet, so only a name this like a known one is taken for a misspelling.
MISSPELLING = 0.75


def read(model: type[BaseModel], table: Any) -> dict[str, Any]:
    """The values that a table sets, by Python name. Keys may be spelt with dashes or with underscores."""
    if not isinstance(table, Mapping):
        raise UsageError(f"expected a table, not {table!r}")
    keys: dict[str, str] = {}  # as the user spelt them
    for key in table:
        name = key.replace("-", "_")
        if name not in model.model_fields:
            raise unknown("key", key, [field.replace("_", "-") for field in model.model_fields])
        if keys.setdefault(name, key) != key:
            raise UsageError(f"{key} is set twice")
    try:
        valid = model.model_validate({name: table[key] for name, key in keys.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "missing":
            raise UsageError(f"it has no {name}") from None
        if problem["type"] == "value_error":
            raise UsageError(str(problem["ctx"]["error"])) from None
        wanted = model.model_fields[name].description
        raise UsageError(f"{keys[name]} must be {wanted}, not {table[keys[name]]!r}") from None
    return {name: getattr(valid, name) for name in keys}


# The validators import torch only when their key is used, since every pytest run reads this table.


def _function_name(name: str) -> str:
    module, _, function = name.partition(":")
    if not all(map(str.isidentifier, [*module.split("."), *function.split(".")])):
        raise UsageError(f"a reference is named as MODULE:FUNCTION, not as {name!r}")
    return name


def _check(name: str) -> str:
    from opcheck.checks.registry import all_checks

    if name not in all_checks() and difflib.get_close_matches(name.lower(), all_checks(), cutoff=MISSPELLING):
        raise unknown("check", name, all_checks())
    return name


def _kind(name: str) -> str:
    import opcheck.checks.registry  # noqa: F401  (the checks define their kinds)
    from opcheck.model.kinds import kind_names

    if name not in kind_names() and not name.startswith("raises "):
        raise unknown("kind", name, [*kind_names(), "raises RuntimeError"])
    return name


def _isolation(name: str) -> str:
    from opcheck.workers.worker import Isolation

    return require_known("isolation", name, map(str, Isolation))[0]


def _scope(name: str) -> str:
    return require_known("scope", name, map(str, Scope))[0]


def _effort(name: str) -> str:
    return require_known("effort", name, EFFORTS)[0]


def _device(name: str) -> str:
    """This machine need not have it."""
    if name in ("cpu", "cuda"):
        return name
    import torch

    try:
        return str(torch.device(name))
    except RuntimeError:
        raise unknown("device", name, ("cpu", "cuda", "cuda:1")) from None


def _versions(text: str) -> str:
    wanted = text.strip()
    if wanted[0].isdigit():
        wanted = f"=={wanted.removesuffix('.*')}.*"
    try:
        return str(SpecifierSet(wanted))
    except InvalidSpecifier:
        raise UsageError(f'torch must be versions such as "2.11" or ">=2.11,<2.13", not {text!r}') from None


def _known_failures(tables: Any) -> list[dict[str, Any]]:
    if not isinstance(tables, list):
        raise UsageError(
            "known-failures must be a list of tables; head each entry with [[tool.opcheck.known-failures]]"
        )
    entries = []
    for number, table in enumerate(tables, 1):
        try:
            entries.append(read(KnownFailureTable, table))
        except UsageError as error:
            raise UsageError(f"known failure {number}: {error}") from None
    return entries


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """One item may stand alone, without a list around it."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _without_repeats(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))


Text = Annotated[str, Field(pattern=r"\S", description="a string that is not empty")]
Count = Annotated[int, Field(ge=1, description="a whole number of at least 1")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, description="a positive number")]
CheckName = Annotated[Text, AfterValidator(_check)]
Device = Annotated[Text, AfterValidator(_device)]
_ONE_OR_MANY, _DISTINCT = BeforeValidator(_as_tuple), AfterValidator(_without_repeats)
_NAMES = Field(description="a list of strings")
_SOME_NAMES = Field(min_length=1, description="a list that is not empty, of strings")


class _Table(BaseModel):
    """A default only says that its key is optional. `read` never returns one."""

    model_config = ConfigDict(strict=True, defer_build=True)


class Options(_Table):
    """What a marker or an option can set too."""

    seed: Annotated[int, Field(ge=0, description="a whole number of at least 0")] = 0
    effort: Annotated[Text, AfterValidator(_effort)] = ""
    max_examples: Count = 0
    max_graphs: Count = 0
    max_elements: Count = 0
    compile: Annotated[bool, Field(description="true or false")] = False
    strict: Annotated[bool, Field(description="true or false")] = False
    deterministic: Annotated[bool, Field(description="true or false")] = False
    batch_invariant: Annotated[
        dict[Text, int], Field(description="a table of arguments and axes, such as {x = 0}")
    ] = {}
    devices: Annotated[tuple[Device, ...], _SOME_NAMES, _ONE_OR_MANY, _DISTINCT] = ()
    checks: Annotated[tuple[CheckName, ...], _SOME_NAMES, _ONE_OR_MANY, _DISTINCT] = ()
    skip: Annotated[tuple[CheckName, ...], _NAMES, _ONE_OR_MANY, _DISTINCT] = ()
    timeout: Positive = 0
    scope: Annotated[Text, AfterValidator(_scope)] = ""
    isolation: Annotated[Text, AfterValidator(_isolation)] = ""
    jobs: Count = 0
    time_budget: Positive = 0


class ProjectTable(Options):
    folder: Text = ""
    regressions: Annotated[tuple[Text, ...], _NAMES, _ONE_OR_MANY, _DISTINCT] = ()
    gpu_gib_per_worker: Positive = 0
    references: Annotated[
        dict[Text, Annotated[Text, AfterValidator(_function_name)]],
        Field(description='a table such as {"shop::scale" = "tests.references:scale"}'),
    ] = {}
    known_failures: Annotated[Any, AfterValidator(_known_failures)] = ()


class KnownFailureTable(_Table):
    op: Text
    check: CheckName
    reason: Text
    device: Device = ""
    torch: Annotated[Text, AfterValidator(_versions)] = ""
    kind: Annotated[Text, AfterValidator(_kind)] = ""
    cause: Text = ""
    depends_on: Annotated[tuple[Text, ...], _NAMES, _ONE_OR_MANY, _DISTINCT] = ()
