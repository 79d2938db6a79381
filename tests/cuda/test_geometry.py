"""The launches fit the shape, and the sums of ordinary terms stay in float32."""

import re

from hypothesis import given
from hypothesis import strategies as st

from onnx_act.build import cuda_bundle
from onnx_act.definitions.catalogue import entries
from onnx_act_kernels.cuda import geometry
from onnx_act_kernels.dtypes import DTYPES

(ENTRY,) = entries(["prelu"], ["backward"], ["float32"])
IF_SMALL_ELSE = r"^( +)if \([^\n]* < \(\*\(float [^\n]*\{$(.*?)^\1\} else \{$.*?^\1\}$"


def plan(sizes, dtype="float32"):
    return geometry.plan(ENTRY.signature, DTYPES[dtype], sizes)


def threads_of(sizes):
    return {launch.layout: launch.blocks * launch.threads for launch in plan(sizes).launches if launch.blocks}


def test_a_slope_for_each_element_of_an_image_takes_no_more_threads_than_slopes():
    slopes = 64 * 56 * 56
    assert max(threads_of((8, slopes, 1)).values()) <= slopes


def test_three_channels_last_fill_the_gpu_and_leave_few_terms_for_the_last_kernel():
    sizes = (500_000, 3, 1)
    assert threads_of(sizes)["packed"] > 30_000
    assert plan(sizes).partial_sums < 10_000


@given(st.integers(1, 4096), st.integers(1, 4096), st.integers(1, 4096), st.sampled_from(["float16", "float64"]))
def test_one_kernel_reads_the_data_and_the_partial_sums_are_few(outer, channels, inner, dtype):
    packed, planar, _ = (chosen := plan((outer, channels, inner), dtype)).launches
    assert (packed.blocks > 0) != (planar.blocks > 0)
    assert chosen.partial_sums <= outer * channels * inner + channels


def test_float64_serves_only_vectors_with_a_huge_term(bundle):
    kernels = cuda_bundle.source_of([ENTRY], (bundle / cuda_bundle.SOURCE).read_text()).split(cuda_bundle.KERNEL_START)
    for kernel in kernels[1:3]:
        main_loop = re.search(r"^    for \(.*?^    }", kernel, re.M | re.S).group()
        usual_path, count = re.subn(IF_SMALL_ELSE, r"\2", main_loop, flags=re.M | re.S)
        assert count > 0
        assert "double" in main_loop and "double" not in usual_path
