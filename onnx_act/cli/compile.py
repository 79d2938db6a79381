"""`onnx-act compile`."""

from pathlib import Path
from typing import Any

import click

from . import options
from .output import example


@click.command("compile", epilog=example("compile --target aarch64 --dtype float32,int8 -o bundle"))
@click.option("--target", required=True, help="A name from `onnx-act targets`, cuda-sm_80,sm_90, or a TVM target.")
@click.option("-o", "--output", type=options.PATH, required=True, help="The folder to write.")
@options.activations
@options.dtypes
@options.directions
@click.option("--cpu", help="Schedule for this processor, by its LLVM name, such as cortex-a76.")
@click.option("--os", "system", type=click.Choice(["linux", "macos", "windows"]), help="By default Linux.")
@click.option("--native-float16", is_flag=True, help="On aarch64, allow and require the Armv8.2 float16 instructions.")
def compile_(target: str, output: Path, **settings: Any) -> None:
    """Build a stand-alone bundle of kernels for a CPU or GPU. No cross toolchain is needed."""
    from ..build.bundles import compile_bundle

    click.echo(f"compiling for {target} ...", err=True)
    bundle = compile_bundle(target, output, **settings)
    click.echo(
        f"wrote {len(bundle.entries)} kernels for {bundle.target['name']} to {output}; `onnx-act validate` checks them"
    )
