"""Lines that were written for `vllm serve`, as `check`, `serve` and the launch scripts read them."""

import json
import shlex
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.cli import check, engine_options, main, secrets, serve, worker
from draftlane.engines.vllm.backend import VllmBackend
from draftlane.engines.vllm.command_line import server_flags
from draftlane.engines.vllm.command_line.config_file import with_config_file
from draftlane.engines.vllm.command_line.flag_table import all_flags
from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.engines.vllm.command_line.secrets import split_secrets
from draftlane.engines.vllm.plan import capabilities
from draftlane.errors import DraftlaneError, UsageError
from draftlane.launcher import dry_run, options
from tests.support.checkpoints.adapters import write_adapter
from tests.support.launch_lines import ACCEPTED, CONFIG, REFUSED, words_of, write_files
from tests.unit.planning.specimens import model, write

ON_GPUS = ("--hardware", "cuda")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return write_files(folder, write(folder / "target", model()))


@pytest.fixture(autouse=True, params=[release.version for release in capabilities.RELEASES[1:]])
def version(request, monkeypatch):
    monkeypatch.setenv(capabilities.VERSION_VARIABLE, request.param)
    monkeypatch.delenv("DYN_HTTP_PORT", raising=False)
    return request.param


def parse(command, words):
    return main.parse([command, *words, *ON_GPUS])


def planned(command, words):
    return VllmBackend().plan(engine_options.engine_args(*parse(command, words)))


def dry_run_of(words):
    if not words[0].startswith("-"):
        words = ["--model", *words]
    flags = with_config_file(options.read_words([*words, *ON_GPUS]), options.NARGS)
    chosen = options.parse_options(split_secrets(flags, options.SECRETS)[0])
    dry_run.check_flags(chosen)
    return chosen


def checked(words, capsys):
    status = check.run(*parse("check", [*words, "--json"]))
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("line", ACCEPTED)
def test_a_real_line_is_accepted_everywhere_and_so_is_the_line_to_fall_back_to(line, files, capsys):
    words = words_of(line, files)
    status, result = checked(words, capsys)
    assert (status, result["model"]) == (0, files["MODEL"]), result["findings"]
    config = planned("serve", words)
    if files["MODEL"] not in words[1:] or "--model" in words:  # A script takes no model by position.
        assert dry_run_of(words).model == files["MODEL"]

    fallback = shlex.split(result["vllm_command"].partition("vllm serve ")[2])
    again = planned("serve", fallback)
    assert (again.engine_flags + again.api_flags).argv == (config.engine_flags + config.api_flags).argv
    assert (again.adapters, again.tool_call_parser) == (config.adapters, config.tool_call_parser)


@pytest.mark.parametrize(("flags", "fix"), REFUSED.items())
def test_a_refusal_is_the_same_everywhere_and_names_the_flag_and_the_fix(flags, fix, files):
    words = [files["MODEL"], *words_of(flags, files)]
    for attempt in (
        lambda: planned("check", words),
        lambda: planned("serve", words),
        lambda: dry_run_of(words),
    ):
        with pytest.raises(DraftlaneError) as refusal:
            attempt()
        assert fix in str(refusal.value)
        assert read_flags(words[1:]).flags[-1].spelling in str(refusal.value)


def test_a_flag_of_one_release_is_refused_for_the_other(files, version):
    of_this, of_other = ["--disable-log-requests"], ["--mamba-cache-mode", "align"]
    if version == "0.35":
        of_other = ["--enable-prefill-hold"]
    else:
        of_this = ["--enable-prefill-hold"]
    assert planned("serve", [files["MODEL"], *of_this]).engine_flags.argv[-1] == of_this[-1]
    with pytest.raises(DraftlaneError, match=f"{of_other[0]}: .* vLLM {version} .* drop it"):
        planned("serve", [files["MODEL"], *of_other])


def test_every_flag_of_the_server_has_one_fate():
    fates = [
        *server_flags.FRONTEND,
        *server_flags.WORKER,
        *server_flags.API,
        *server_flags.ALREADY_SO,
        *server_flags.REFUSED,
    ]
    specs = all_flags().specs
    assert len(fates) == len(set(fates))
    assert {name for name, spec in specs.items() if spec.server} <= set(fates) <= set(specs)


def flags_of(command):
    parser = main._Parser()
    import_module(f"draftlane.cli.{command}").add_arguments(parser)
    return {flag for flag in parser._option_string_actions if "_" not in flag} - {"-h", "--help"}


def test_the_launcher_knows_the_flags_of_the_commands_that_it_starts():
    frontend = {*options.FRONTEND_FLAGS, *options.HTTP_FLAGS}
    assert frontend <= flags_of("frontend")
    known = options.OUR_FLAGS | all_flags().by_spelling.keys()
    assert flags_of("serve") | flags_of("worker") <= known
    assert flags_of("serve") | flags_of("worker") <= flags_of("check")


def test_each_flag_reaches_its_owner(files):
    line = (
        "--served_model_name a b --port=9000 {MODEL} --host 0.0.0.0 --root_path api/ --tensor-parallel 2 "
        """--allowed-origins '["https://a.example"]' --default-chat-template-kwargs.enable_thinking false """
        "--enable-lora --lora-modules sql={FOLDER}/adapter --disable-log-stats --no-enable-scale-out"
    )
    args, _ = parse("serve", words_of(line, files))
    config = planned("serve", words_of(line, files))
    assert (args.http_host, args.http_port, args.root_path) == ("0.0.0.0", 9000, "/api")
    assert (args.allowed_origins, worker.served_names(args, config)) == (("https://a.example",), ["a", "b"])
    assert config.engine_flags.argv[-3:] == ("--tensor-parallel-size", "2", "--enable-lora")
    assert server_flags.canonical(config.api_flags) == (
        '--default-chat-template-kwargs={"enable_thinking": false}',
    )
    assert [adapter.name for adapter in config.adapters] == ["sql"]


def test_a_script_gives_each_flag_to_its_component(files):
    chosen = dry_run_of(
        words_of("{MODEL} --port 9000 --allow_credentials -tp 2 --root-path=/a --seed 1", files)
    )
    assert (chosen.http_port, chosen.frontend_flags()) == (9000, ["--allow_credentials", "--root-path=/a"])
    assert chosen.worker_flags() == ["-tp", "2", "--seed", "1", *ON_GPUS]


def test_the_line_to_fall_back_to_keeps_the_listener_and_needs_the_key(files, capsys):
    words = words_of("{MODEL} --port 9000 --api-key sesame --served-model-name a b --root-path /x", files)
    command = checked(words, capsys)[1]["vllm_command"]
    assert command.startswith("VLLM_API_KEY=${VLLM_API_KEY:?} vllm serve ") and "sesame" not in command
    assert "--served-model-name a b --host 127.0.0.1 --port 9000 --root-path /x" in command


def test_named_keys_do_not_leave_the_line_to_fall_back_to_open(files, capsys, tmp_path):
    (tmp_path / "keys.yaml").write_text("search: sesame")
    command = checked([files["MODEL"], "--api-keys-file", str(tmp_path / "keys.yaml")], capsys)[1]
    assert command["vllm_command"].startswith("VLLM_API_KEY=${VLLM_API_KEY:?} ")


@pytest.mark.parametrize(
    ("flags", "depth"), [("", 4), ("--depth 6", 6), ("--spec-method ngram --spec-tokens 9", 9)]
)
def test_the_line_to_fall_back_to_does_not_draft_to_the_governors_ceiling(flags, depth, files, capsys):
    command = checked([files["MODEL"], *flags.split()], capsys)[1]["vllm_command"]
    assert json.loads(shlex.split(command)[-1])["num_speculative_tokens"] == depth


@pytest.mark.parametrize(
    "flags",
    [
        "--api-server-count 0",
        "--api-keys-file /no/keys.yaml",
        "--api-key sesame --metrics-key sesame",
        "--ssl-certfile {FOLDER}/certificate.pem",
        "--middleware no.such.module",
        "--lane plain",
        "--headless",
        "-tp 2 --nnodes 2 --node-rank 1",
    ],
)
def test_check_refuses_the_commands_own_flags_in_the_words_of_serve(flags, files, monkeypatch):
    monkeypatch.setattr(serve.stderr_filter, "mute", lambda: None)
    words, messages = [files["MODEL"], *words_of(flags, files)], set()
    for name, command in (("check", check), ("serve", serve)):
        with pytest.raises(DraftlaneError) as refusal:
            command.run(*parse(name, words))
        messages.add(str(refusal.value))
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("line", "kept", "keys"),
    [
        ("serve --api-key k1 k2 --max-model-len 8192 M", "serve M --max-model-len 8192", "k1 k2"),
        ("serve --api-key k1 a/b --enforce-eager M", "serve M --enforce-eager", "k1 a/b"),
        ("check M --api-key k1 k2", "check M", "k1 k2"),
        ("serve --api-key k1 k2 org/m", "serve org/m", "k1 k2"),
        ("serve --api-key k1 k2 --model M", "serve M", "k1 k2"),
        ("serve --served-model-name a M --api-key k1 k2", "serve M --served-model-name a", "k1 k2"),
        ("serve --api-key k1 org/m --served-model-name a b", "serve org/m --served-model-name a b", "k1"),
        ("serve M --api_k k1 k2", "serve M", "k1 k2"),
        ("serve --api-key=k1 M", "serve M", "k1"),
        ("serve M --api-key -k1 -tp 2", "serve M -tp 2", "-k1"),
        ("frontend --api-key k1 k2 --port 1", "frontend --port 1", "k1 k2"),
        ("policy --admin-key k1 M --depth 2", "policy M --depth 2", "k1"),
        ("tune --api-key k1 M -oout.csv", "tune M -oout.csv", "k1"),
    ],
)
def test_keys_leave_the_arguments_and_the_model_stays(line, kept, keys):
    words, moved = secrets.split(line.split()[0], main.read(line.split())[1])
    assert (words, [value.split("\n") for value in moved.values()]) == (kept.split(), [keys.split()])


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("--api-key k1 sesame", "put it first"),
        ("--api-key k1 a/sesame --served-model-name a org/m", "put it first"),
        ("M --api-key=k1 sesame", "takes one value"),
        ("M --admin-key k1 sesame", "takes one value"),
        ("M --api-key ''", "needs a value"),
        ("--model M sesame", "takes one value"),
    ],
)
def test_a_line_that_is_unclear_is_refused_without_showing_a_key(line, fix):
    with pytest.raises(UsageError, match=fix) as refusal:
        secrets.split("serve", main.read(["serve", *shlex.split(line)])[1])
    assert "sesame" not in str(refusal.value)


def test_a_config_files_model_yields_to_one_anywhere_on_the_line_and_takes_no_key(files):
    config = ("--config", files["FOLDER"] + "/serve.yaml")
    assert main.parse(["serve", "--port", "1", "other", *config])[0].model == "other"
    line = main.read(["serve", "--api-key", "k1", "a/b", *config])[1]
    assert (line.positionals, line.flags.words("api-key")) == ((files["MODEL"],), ("k1", "a/b"))


def test_a_short_flag_may_touch_its_value():
    assert main.parse(["tune", "-oout.csv", "M"])[0].output == Path("out.csv")


def test_a_name_before_the_model_is_still_one_name(files):
    args, _ = main.parse(["serve", "--served-model-name", "a", files["MODEL"]])
    assert (args.model, args.served_model_name) == (files["MODEL"], ["a"])


def test_a_template_may_be_given_in_line(files, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    template = "{% for m in messages %}{{ m.content }}{% endfor %}" * 20
    assert (
        parse("serve", [files["MODEL"], "--chat-template", template])[0].chat_template.read_text() == template
    )


def test_a_worker_sends_the_listeners_flags_to_the_frontend_and_back(files):
    with pytest.raises(UsageError, match="--root-path belongs to the frontend"):
        planned("worker", [files["MODEL"], "--root-path", "/x"])
    with pytest.raises(UsageError, match="give it to `draftlane worker`"):
        main.parse(["frontend", "--response-role", "bot"])


def test_headless_needs_an_engine_that_spans_nodes(files):
    with pytest.raises(UsageError, match="--nnodes or --data-parallel-size"):
        check.run(*parse("check", [files["MODEL"], "--headless"]))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"r": 48}, "--max-lora-rank: it is 16, and sql has rank 48; raise it to 64"),
        ({"use_dora": True}, "use_dora.*merge"),
    ],
)
def test_an_adapter_that_vllm_would_not_load_is_refused(config, message, files, tmp_path):
    write_adapter(tmp_path, **config)
    with pytest.raises(DraftlaneError, match=message):
        planned("serve", [files["MODEL"], "--enable-lora", "--lora-modules", f"sql={tmp_path}"])


def test_the_command_line_wins_over_the_config_file(files):
    args, flags = parse(
        "serve", ["other/model", "--port", "1", "--config", files["FOLDER"] + "/serve.yaml", "-tp=4"]
    )
    assert (args.model, args.http_port, args.served_model_name) == ("other/model", 1, ["chat", "chat-v2"])
    assert (flags.count("tensor-parallel-size"), flags.switch("enable-prefix-caching")) == (4, False)
    assert flags.mapping("compilation-config") == {"cudagraph_mode": "FULL_DECODE_ONLY"}
    assert (args.allowed_origins, args.speculate) == (("https://a.example",), "off")


def read_config(path):
    return with_config_file(read_flags([f"--config={path}"]), {})


SAVED_AS = {
    "with a byte order mark": lambda text: text.encode("utf-8-sig"),
    "in UTF-16": lambda text: text.encode("utf-16"),
    "with CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "as a document": lambda text: f"---\n# Production\n{text}...\n".encode(),
    "with dashes before a key": lambda text: text.replace("\nport:", "\n--port:").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_config_file_reads_the_same_however_it_was_saved(form, tmp_path):
    clean, saved = tmp_path / "clean.yaml", tmp_path / "saved.yaml"
    clean.write_text(CONFIG)
    saved.write_bytes(SAVED_AS[form](CONFIG))
    assert read_config(saved) == read_config(clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"port:8000", "holds no flags"),
        (b"", "holds no flags"),
        (b"api-key: sesame: x\n", "line 1, is not YAML"),
        (b"seed: 1\n\tport: 2\n", "line 2, is not YAML"),
        (b"port:\n", "port has no value"),
        (b"response-role: \xe9\n", "UTF-8"),
        (b"config: other.yaml\n", "merge them"),
        (None, "cannot read"),
    ],
)
def test_a_broken_config_file_is_named_with_the_cause(content, message, tmp_path: Path):
    path = tmp_path / "serve.yaml"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UsageError, match=message) as refusal:
        read_config(path)
    assert str(path) in str(refusal.value) and "sesame" not in str(refusal.value)


FLAGS = (["-tp", "2"], ["--enforce-eager"], ["--seed=1"], ["--port", "9"], ["-O3"], ["--skip-check"], ["a/b"])


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.permutations(FLAGS))
def test_the_model_may_stand_anywhere(groups):
    args, rest = main.parse(["serve", *(word for group in groups for word in group)])
    assert (args.model, args.http_port) == ("a/b", 9)
    assert sorted(rest.argv) == sorted(["-tp", "2", "--enforce-eager", "--seed=1", "-O3"])
