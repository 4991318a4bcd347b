"""Errors with several causes, the families of errors, and logs that no rule knows."""

import io
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from ds_xpu import settings
from ds_xpu.cli import main
from ds_xpu.commands.redaction import redact
from ds_xpu.hardware import masks
from ds_xpu.report.explain import BLOCK_SIZE, explain
from ds_xpu.report.explain.catalog import clues, signatures, tomllib
from ds_xpu.report.explain.result_codes import name_numbers
from tests.rigs.tools import TOOLS, require_path

LOGS = Path(__file__).with_name("logs")
LATER_REPORTS = tomllib.loads((LOGS / "later-reports.toml").read_text())
LOST = "RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)\n"
LAUNCHER = "[2026-01-02 03:04:05,678] [ERROR] [launch.py:341] ['python', 'train.py'] exits with return code = {}\n"  # noqa: E501


def explained(log):
    return explain(io.BytesIO(log.encode()))


def ids(log):
    return [(check.id, check.status) for check in explained(log).checks]


def causes(log):
    return [cause.id for cause in explained(log).checks[0].causes]


def a_traceback(file, error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3, in <module>']
    lines += ["    main()", f'  File "{file}", line 12, in main', "    step()", "    ^^^^^^", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


# logs/ has the lines that programs printed in public reports, each named for its report. The
# answers are model-labelled: the leading check, and words of the advice that the report confirms.
@pytest.mark.parametrize(
    ("name", "check_id", "words"),
    [
        ("alcf-cassini-overflow", "fabric-queue", "FI_CXI_DEFAULT_CQ_SIZE"),
        ("aurora-empty-cache-leak", "out-of-resources", "empty_cache()"),
        ("aurora-usm-pointer", "usm-pointer", "unset PYTORCH_ALLOC_CONF"),
        ("ipex-799-hard-coded-cuda", "cuda", "Write xpu for cuda"),
        ("ipex-llm-13324-engine", "onednn-engine", "causes: An integrated GPU beside"),
        ("llm-scaler-594-ipc-handle", "ipc-handle", "CCL_SYCL_ALLTOALL_TMP_BUF=1"),
        ("llvm-22834-bare-segfault", "crash", "gdb"),
        ("mace-1046-nccl-backend", "nccl", "xccl"),
        ("neg-pytorch-55884-cpu-primitive", "onednn-engine", "ran on the CPU"),
        ("neg-xft-134-cpu-job-ccl-warn", "crash", "on the CPU does not need it"),
        ("oneccl-190-unknown-memory-type", "unknown-memory-type", "CCL_ALLTOALLV=naive"),
        ("oneccl-217-pidfd", "pidfd", "--cap-add SYS_PTRACE"),
        ("peft-2450-empty-adapter", "saved-partitioned", "Save it again"),
        ("pytorch-147226-conda-glibcxx", "old-libstdcxx", "libstdcxx-ng"),
        ("pytorch-179891-properties-segfault", "crash", "libze1 libze-intel-gpu1"),
        ("pytorch-187277-graph-synchronize", "crash", "current_stream().synchronize()"),
        ("pytorch-189811-free-memory-native", "free-memory-query", "--upgrade torch"),
        ("triton-2548-ze-api-header", "level-zero-headers", "libze-dev"),
        ("trl-1971-size-zero", "partitioned-weight", "outside its module"),
        ("xpu-ops-1328-no-backend-for-xpu", "no-xpu-backend", "xccl"),
        ("xpu-ops-1956-gpu-segfault-one-device", "engine-reset", "ZE_SERIALIZE=2"),
        ("xpu-ops-3155-device-lost-is-oom", "device-lost", "memory is full"),
        ("xpu-ops-4427-expandable-segments", "device-lost", "expandable_segments:True"),
    ],
)
def test_public_report(name, check_id, words, capsys):
    main(["explain", str(LOGS / f"{name}.log")])
    assert words in capsys.readouterr().out
    assert ids((LOGS / f"{name}.log").read_text())[0][0] == f"log.{check_id}"


def test_an_error_whose_next_line_is_known_is_not_also_called_unknown():
    log = (LOGS / "peft-2450-empty-adapter.log").read_text()
    assert ids(log) == [("log.saved-partitioned", "fail")]


@pytest.mark.parametrize("thread", LATER_REPORTS)
def test_later_public_report(thread):
    report = LATER_REPORTS[thread]
    failure = explained(report["log"]).first_failure
    assert failure.id != "log.ds-xpu-error" and report.get("answer", "") in str(failure)


def test_causes_are_a_new_field_beside_the_old_ones(run_json):
    status, document = run_json("explain", LOGS / "xpu-ops-3155-device-lost-is-oom.log")
    (check,) = document["checks"]
    assert (status, list(check)) == (1, ["id", "status", "summary", "fix", "causes"])
    assert len(check["causes"]) > 3 and check["fix"] == check["causes"][0]["fix"]
    for cause in check["causes"]:
        assert list(cause) == ["id", "summary", "evidence", "test", "fix"] and cause["test"]


def test_the_number_of_ranks_moves_the_causes():
    several, unknown = causes(f"[rank1]: {LOST}"), causes(LOST)
    assert several.index("all-reduce-hangs") < several.index("bad-access")
    assert unknown.index("all-reduce-hangs") > unknown.index("bad-access")
    assert "all-reduce-hangs" not in causes(f"dist_world_size=1\n{LOST}")
    assert "all-reduce-hangs" in causes(f"dist_world_size=16\n{LOST}")


@pytest.mark.parametrize(
    ("line", "likeliest"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", "expandable-segments"),
        ('  File "/x/torch/distributed/distributed_c10d.py", line 2', "all-reduce-hangs"),
        ("xe 0000:03:00.0: [drm] GT0: Timedout job: seqno=4", "kernel-timed-out"),
        ("try setting PYTORCH_ALLOC_CONF=expandable_segments:True to avoid", "gpu-memory-full"),
    ],
)
def test_a_sign_anywhere_in_the_log_puts_its_cause_first(line, likeliest):
    assert causes(f"{line}\n" + " " * BLOCK_SIZE + f"\n{LOST}")[0] == likeliest


def test_evidence_names_its_line_and_rules_causes_out():
    log = f"step 1\nPYTORCH_ALLOC_CONF=expandable_segments:True\nData Center GPU Max 1550\n{LOST}"
    assert "(line 2)" in explained(log).checks[0].causes[0].evidence
    assert "no-peer-to-peer" not in causes(log)


def test_oneccl_is_not_blamed_for_a_fault_of_one_process():
    fault = (LOGS / "xpu-ops-1956-gpu-segfault-one-device.log").read_text()
    assert "stale-handle" not in causes(fault) and "stale-handle" in causes(f"[rank1]: x\n{fault}")
    assert causes((LOGS / "llvm-22834-bare-segfault.log").read_text()) == []


def test_the_catalog_holds_together():
    known = {clue.id for clue in clues()}
    assert len({each.id for each in signatures()}) == len(signatures())
    for each in signatures():
        assert each.fix or any(
            not (c.needs_a_sign or c.needs_ranks or c.against) for c in each.causes
        )
        assert all({*cause.signs, *cause.against} <= known for cause in each.causes)
        texts = [each.summary, each.fix, *(c.summary + c.test + c.fix for c in each.causes)]
        assert [redact(text) for text in texts] == texts
        assert not re.search(r"ZES_ENABLE_SYSMAN=|/lib/libfabric| > \w|\btee\b", " ".join(texts))


def result_codes(header, prefix):
    pattern = rf"\b({prefix}_RESULT_\w*ERROR_\w+)(?: \[\[deprecated\]\])? =\s+(\w+)"
    return re.findall(pattern, Path(header).read_text())


def test_every_result_code_of_the_headers():
    installer = ".ci/install-report.sh"
    level_zero = result_codes(require_path("/usr/include/level_zero/ze_api.h", installer), "ZE")
    ur_header = require_path(TOOLS / "sycl-2026.0/include/unified-runtime/ur_api.h", installer)
    unified = result_codes(ur_header, "UR")
    assert len(level_zero) > 35 and len(unified) > 75

    without_a_meaning = set()
    for name, _ in level_zero + unified:
        ((check_id, status),) = ids(f"RuntimeError: failed with error: 1 ({name})")
        assert status == "fail" and check_id != "log.last-error", name
        if check_id == "log.driver-error":
            without_a_meaning.add(name.split("ERROR_")[1])
    assert without_a_meaning == {"UNKNOWN", "ADAPTER_SPECIFIC", "IN_EVENT_LIST_EXEC_STATUS"}
    for name, number in level_zero:
        assert ids(f"Triton Error [ZE]: {number}") == ids(f"(rc={int(number, 16)})") == ids(name)


def test_a_number_alone_is_no_result_code():
    for text in (b"tokens seen: 1879048193", b"mapped at 0x70000001", b"error 0.12147483646"):
        assert name_numbers(text) == text


@pytest.mark.parametrize(
    ("line", "check_id"),
    [
        ("oneCCL: comm.cpp:661 get_topo: EXCEPTION: anything new", "oneccl-error"),
        (
            "oneCCL: comm_selector.cpp:57 create: EXCEPTION: ze_data was not initialized",
            "oneccl-level-zero",
        ),
        (
            "oneCCL: a.cpp:2 f: EXCEPTION: ze error, code: ZE_RESULT_ERROR_DEVICE_LOST",
            "device-lost",
        ),
        (
            "|CCL_ERROR| atl_ofi.cpp:1 f: fi_cq_readerr: err: 5, prov_err: Input/output",
            "fabric-error",
        ),
        ("|CCL_ERROR| PMIx_Init failed: UNREACHABLE", "mpi-start"),
        (
            "ImportError: libpti_view.so.0.10: cannot open shared object file",
            "oneapi-library-missing",
        ),
        ("ImportError: libfoo.so.2: cannot open shared object file", "library-missing"),
        ("OSError: libcudart.so.12: cannot open shared object file", "cuda-package"),
        ("ImportError: /x/a.so: undefined symbol: zeNewFunctionExp", "level-zero-loader-old"),
        ("ImportError: /x/a.so: undefined symbol: urNewFunctionExp", "runtime-shadowed"),
        ("ImportError: /x/a.so: undefined symbol: _ZN3c104impl3cowEv", "torch-extension-mismatch"),
        ("ImportError: /x/a.so: undefined symbol: other", "symbol-missing"),
        ("AttributeError: module 'torch._C' has no attribute '_cuda_setDevice'", "cuda"),
        ("torch._inductor.exc.TritonMissing: Cannot find a working triton", "triton-missing"),
        (
            "DistNetworkError: The server socket has failed to listen. name: EADDRINUSE",
            "port-in-use",
        ),
        ("Native API failed. Native API returns: -999 (Unknown PI error)", "driver-error"),
        ("run.sh: line 4: 1234 Killed                  python train.py", "killed"),
        ("Fatal error in internal_Group_incl: Invalid rank", "mpi-start"),
        ("ds_xpu: rank 1 on node2 is lost: it got signal 9 (Killed). Ending the job.", "killed"),
        ("ds_xpu: rank 1 on node2 is lost: it exited with status 1.", "rank-failed"),
        ("ds_xpu: ranks 8-15 on n2 are lost: that node or its launcher has stopped.", "peer-gone"),
        ("KernelError: the kernel adam_f32 failed its check on B580: 3 wrong", "kernel-check"),
        (LAUNCHER.format(-9), "killed"),
        (LAUNCHER.format(-11), "crash"),
        (LAUNCHER.format(1), "rank-failed"),
    ],
)
def test_a_member_of_each_family(line, check_id):
    assert ids(line) == [(f"log.{check_id}", "fail")]


def test_sysman_does_not_hide_a_missing_gpu():
    log = "UserWarning: Can't initialize Level Zero Sysman\nUserWarning: XPU device count is zero!"
    assert ids(log) == [("log.no-xpu", "fail"), ("log.sysman", "warn")]


@pytest.mark.parametrize("folder", ["lib", "lib/libfabric"])
def test_the_printed_provider_path_is_where_the_providers_are(folder, tmp_path):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "libtcp-fi.so").touch()
    command = explained("fi_getinfo error: ret -61").checks[0].fix.splitlines()[1]
    script = f'python() {{ echo "$PREFIX"; }}; {command}; echo "$FI_PROVIDER_PATH"'
    env = os.environ | {"PREFIX": str(tmp_path)}
    found = subprocess.check_output(["bash", "-c", script], env=env, text=True)
    assert found.strip() == str(tmp_path / folder)


@pytest.mark.parametrize("prefix", ["", "[rank1]: ", "node2: [rank13]: "])
@pytest.mark.parametrize(
    "error", ["KeyError: 0", "subprocess.TimeoutExpired: 5 s", "AssertionError"]
)
def test_an_unknown_error_is_quoted_ahead_of_its_aftermath(prefix, error):
    log = a_traceback("a.py", "ValueError: handled") + a_traceback("data.py", error, prefix)
    log += a_traceback("comm.py", "RuntimeError: Connection closed by peer [10.0.0.1]:4", prefix)
    (check,) = explained(log + LAUNCHER.format(1)).checks
    assert (check.id, check.status) == ("log.last-error", "fail")
    assert check.summary.endswith(f"at data.py:12: {error}") and "DS_XPU_HOST" in check.fix


def test_an_unknown_error_is_not_hidden_by_a_known_one():
    log = "UserWarning: XPU device count is zero!\n" + a_traceback("a.py", "KeyError: 'text'")
    assert ids(log) == [("log.no-xpu", "fail"), ("log.last-error", "warn")]
    log = "|CCL_WARN| pidfd is not supported\n" + a_traceback("a.py", "KeyError: 'text'")
    assert ids(log) == [("log.last-error", "fail"), ("log.pidfd", "warn")]


def test_a_complaint_counts_only_if_the_job_then_died():
    log = "train.py: error: the following arguments are required: --model\n"
    assert ids(log) == [("log.unknown", "skip")]
    assert "required: --model" in explained(log + LAUNCHER.format(2)).first_failure.summary


def test_an_error_that_the_job_outlived_is_a_warning():
    log = a_traceback("hub.py", "OSError: offline") + "Process 12 exits successfully.\n"
    assert ids(log) == [("log.last-error", "warn")]


def test_a_known_error_that_the_job_outlived_is_no_failure():
    log = "XPU out of memory. Tried to allocate 2.00 GiB\n{'train_runtime': 12.3}\n"
    assert ids(log) == [("log.unknown", "skip")]
    assert ids(log + "RuntimeError: " + log.splitlines()[0]) == [("log.out-of-memory", "fail")]


def test_an_old_exception_does_not_hide_a_crash():
    log = a_traceback("hub.py", "OSError: offline") + "step\n" * 500 + "Segmentation fault\n"
    assert ids(log) == [("log.crash", "fail"), ("log.last-error", "warn")]


def raised_by(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return "".join(traceback.format_exception(caught.value))


def test_our_own_errors_with_and_without_their_traceback(monkeypatch):
    monkeypatch.setenv("DS_XPU_HOST_DEVICES", "two")
    for log in (raised_by(settings.host_devices), raised_by(masks.parse_mask, "all")):
        last_line = log.splitlines()[-1]
        for text in (log, last_line):
            failure = explained(text).first_failure
            assert failure.id == "log.ds-xpu-error" and last_line in failure.summary


def test_an_exception_of_ours_is_known_by_its_name():
    for name in ("runtime.errors.KernelError", "op_builder.builder.OpUnavailable"):
        assert ids(f"[rank0]: ds_xpu.{name}: anything") == [("log.ds-xpu-error", "fail")]


def test_an_error_is_known_by_a_line_of_its_traceback():
    log = a_traceback("a.py", "KeyError: 0").replace("main()", "DeepCompileBuilder().load()")
    assert ids(log * 2) == [("log.deepcompile", "fail")]


def test_our_own_warnings_are_quoted_though_training_goes_on():
    warning = "ds_xpu: the patch fused_step stands aside, since upstream has changed step."
    report = explained(f"ds_xpu: restarting train.py on 2 devices\n{warning}\nloss: 2.0\n")
    assert report.tables[0].rows == [{"id": "log.ds-xpu-warning", "line": 2, "text": warning}]


def test_deepspeeds_errors_with_and_without_their_traceback():
    message = "AssertionError: bfloat16 and fp16 modes cannot be simultaneously enabled"
    installed = f"{sys.prefix}/lib/site-packages/deepspeed/runtime/config.py"
    for log in (message, a_traceback(installed, "AssertionError")):
        failure = explained(log).first_failure
        assert failure.id == "log.deepspeed-error" and "runtime/config.py:" in failure.summary
    assert ids(a_traceback("/me/deepspeed/train.py", "KeyError: 0"))[0][0] == "log.last-error"


def test_a_healthy_log_stays_quiet():
    assert ids((LOGS / "healthy.log").read_text()) == [("log.unknown", "skip")]
