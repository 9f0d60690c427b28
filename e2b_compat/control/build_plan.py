"""The body that starts a build, and what it means to the engine."""

import contextlib
import re
from typing import Annotated

import msgspec
from msgspec import Meta, field

from e2b_compat.http.errors import ApiError, Unsupported
from e2b_compat.services.recipes import build_ending, image_setup
from engine import InvalidRequest, Reference, build_tasks, plans

MAX_STEPS = 500
LABEL = "[0-9a-f]{64}"
_BUILT_IN_IMAGES = {"e2bdev/base": "base", "e2bdev/code-interpreter": "code-interpreter-v1"}
_Text = Annotated[str, Meta(max_length=100_000, pattern=r"^[^\x00]*\Z")]


class GeneralRegistry(msgspec.Struct, tag="registry"):
    username: _Text
    password: _Text

    def login(self) -> build_tasks.Password:
        return build_tasks.Password(self.username, self.password)


class GcpRegistry(msgspec.Struct, tag="gcp", rename="camel"):
    service_account_json: _Text

    def login(self) -> build_tasks.Password:
        return build_tasks.Password("_json_key", self.service_account_json)


class AwsRegistry(msgspec.Struct, tag="aws", rename="camel"):
    aws_access_key_id: Annotated[str, Meta(pattern=r"^[A-Za-z0-9]{1,128}\Z")]
    aws_secret_access_key: _Text
    aws_region: Annotated[str, Meta(pattern=r"^[a-z0-9-]{1,32}\Z")]

    def login(self) -> build_tasks.AwsKeys:
        keys = self.aws_access_key_id, self.aws_secret_access_key
        return build_tasks.AwsKeys(*keys, self.aws_region)


class Step(msgspec.Struct, rename="camel"):
    kind: str = field(name="type")
    args: list[_Text] | None = None
    files_hash: str | None = None
    force: bool | None = None

    def planned(self, number: int) -> plans.Step:
        kind, args = self.kind.upper(), self.args or []
        try:
            action = self._action(kind, args)
        except ValueError as error:
            raise ApiError(400, f"step {number} ({kind[:20]}) is invalid: {error}") from None
        # A variable's value may be a secret, and logs are kept.
        shown = {"ENV": args[::2], "COPY": args[:2]}.get(kind, args[:1])
        return plans.Step(action, " ".join([kind, *shown]), bool(self.force))

    def _action(self, kind: str, args: list[str]) -> plans.Action:
        match kind, args:
            case "RUN", [command, *user] if len(user) < 2:
                return plans.Run(command, *user)
            case "COPY" | "ADD", [source, destination, *more] if len(more) < 3:
                owner, mode = [*more, "", ""][:2]
                if not re.fullmatch(LABEL, self.files_hash or ""):
                    raise ValueError("filesHash must be 64 lower-case hexadecimal digits")
                if not re.fullmatch("0*[0-7]{0,4}", mode):
                    raise ValueError(f"the mode {mode[:20]!r} is not octal")
                bits = int(mode, 8) if mode else None
                return plans.CopyFiles(str(self.files_hash), source, destination, owner, bits)
            case "ENV", _ if len(args) % 2 == 0:
                return plans.SetVariables(list(zip(args[::2], args[1::2], strict=True)))
            case "WORKDIR", [path] if path:
                return plans.SetWorkdir(path)
            case "USER", [name, *_] if name:
                return plans.SetUser(name)
        raise ValueError("it must be RUN, COPY, ENV, WORKDIR or USER, with that step's arguments")


class StartBuild(msgspec.Struct, rename="camel"):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: GeneralRegistry | GcpRegistry | AwsRegistry | None = None
    steps: Annotated[list[Step], Meta(max_length=MAX_STEPS)] | None = None
    force: bool | None = None
    start_cmd: _Text | None = None
    ready_cmd: _Text | None = None

    def plan(self) -> plans.BuildPlan:
        steps = [step.planned(number) for number, step in enumerate(self.steps or [], 1)]
        image, steps = _with_arguments(self.from_image or "", steps)
        commands = self.start_cmd or "", self.ready_cmd or "", build_ending()
        return plans.BuildPlan(self._base(image), steps, bool(self.force), *commands)

    def _base(self, image: str) -> plans.Image | str:
        if self.from_template and not self.from_image:
            if Reference.parse(self.from_template).name == "mcp-gateway":
                raise Unsupported("Failed to start MCP gateway: mcp")
            return self.from_template
        if self.from_template or not self.from_image:
            raise ApiError(400, "exactly one of fromImage and fromTemplate must be given")
        name = plans.ImageName.parse(image)
        if name.registry == plans.DOCKER_HUB and name.repository in _BUILT_IN_IMAGES:
            return _BUILT_IN_IMAGES[name.repository]
        login = self.from_image_registry.login() if self.from_image_registry else None
        return plans.Image(name, login, "user", image_setup())


def _with_arguments(image: str, steps: list[plans.Step]) -> tuple[str, list[plans.Step]]:
    """Expand the ARGs in the FROM image's name, and return the name and the adjusted steps.

    Clients send each ARG as an ENV, so a name's first value is its global one. A later `ARG NAME`,
    which brings that value into the build, arrives as an ENV with an empty value, and is dropped.
    """
    wanted = set(re.findall(r"\$\{?(\w+)", image))
    if not wanted:
        return image, steps
    arguments: dict[str, str] = {}
    expand, kept = plans.Expander(arguments), []
    for step in steps:
        if isinstance(step.action, plans.SetVariables):
            pairs = [
                (name, value)
                for name, value in step.action.pairs
                if value or not (name in wanted and name in arguments)
            ]
            # The step itself reports this error when it runs.
            with contextlib.suppress(InvalidRequest):
                arguments |= {name: expand(value) for name, value in pairs if name not in arguments}
            step = step._replace(action=plans.SetVariables(pairs))
        kept.append(step)
    return plans.expand(image, arguments), kept
