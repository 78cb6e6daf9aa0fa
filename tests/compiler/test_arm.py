"""All the code that training makes also compiles for 64-bit Arm. It is not run there."""

import os
import re
import runpy
import subprocess
import sys
from unittest import mock

import llvmlite.binding as llvm
import pytest

import upswing as up
from upswing.compiler.codegen import arithmetic, machine, tiles
from upswing.compiler.kernels import processor

TRIPLE, CPU, FEATURES = "aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,+bf16"


def code_of_training():
    """The tiles, and the source of all else, in a process with an empty cache and vectors as wide as Arm's."""
    emit, link, modules, found = llvm.TargetMachine.emit_object, machine.link, [], {}
    with (
        mock.patch.object(llvm.TargetMachine, "emit_object", lambda *call: modules.append(str(call[1])) or emit(*call)),
        mock.patch.object(machine, "link", lambda keys, write: found.update(dict.fromkeys(keys)) or link(keys, write)),
        mock.patch("upswing.training.setup.has_bf16", lambda device: True),
    ):
        options = {"engine": "native", "compile_env": True, "precision": "bf16", "threads": 2, "seed": 0}
        up.Trainer("Acrobot-v1", network=up.Network(memory="gru"), num_envs=8, rollout_steps=16, **options).step()
    return list(found), [source for source in modules if "@nest_" not in source]


def assembly(source):
    assert "llvm.x86" not in source and " asm " not in source
    target = llvm.Target.from_triple(TRIPLE)
    arm = target.create_target_machine(CPU, FEATURES, reloc=processor.relocation(target.name), jit=True)
    module = llvm.parse_assembly(re.sub(r'"target-(cpu|features)"="[^"]*"', "", source))
    module.triple, module.data_layout = TRIPLE, str(arm.target_data)
    module.verify()
    return arm.emit_assembly(module)


def compile_for_arm():
    found, others = code_of_training()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    by_hand = "".join(map(assembly, others))
    for sign in ("env_", "sched_yield", "fsqrt"):  # The env's step, a helper thread's wait, and Adam.
        assert sign in by_hand, sign
    emulated = "".join(assembly(tiles.source(tile, "nest")) for tile in found)
    assert "fmla" in emulated and "bfdot" not in emulated

    with mock.patch.dict(os.environ, NUMBA_CPU_NAME=CPU, NUMBA_CPU_FEATURES=FEATURES):
        arm = runpy.run_path(processor.__file__)
    assert arm["WIDTH"] == processor.WIDTH and arm["BF16_NARROW"] is None
    arithmetic.BF16_DOT = arm["BF16_DOT"]
    assert "bfdot" in "".join(assembly(tiles.source(tile, "nest")) for tile in found)


@pytest.mark.slow
def test_kernels_and_an_envs_step_compile_for_arm(tmp_path):
    llvm.initialize_all_targets()
    try:
        llvm.Target.from_triple(TRIPLE)
    except RuntimeError:
        pytest.skip("this build of LLVM has no Arm target")
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", f"from {__name__} import compile_for_arm; compile_for_arm()"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
