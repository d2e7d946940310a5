import pytest

from jaxemb.planning.estimates import Program

PROGRAM = """
%rows (p: f32[1000,8]) -> f32[4,8] {
  ROOT %g = f32[4,8]{1,0} gather(%p, %ids)
}
%test (t: (s32[], f32[4,8])) -> pred[] {
  %bound = s32[]{:T(128)} constant(12)
  ROOT %less = pred[] compare(%bound, %bound), direction=LT
}
%layer (t: (s32[], f32[4,8])) -> f32[4,8] {
  %x = f32[4,8]{1,0:T(8,128)} parameter(0)
  %dot = f32[4,8]{1,0} fusion(%x), metadata={op_name="mlp/dot"}, config={"estimated_cycles":"100"}
  %sum = (bf16[4,8]{1,0}, f32[2]{0}) all-reduce(%dot, %x), to_apply=%add
  ROOT %kernel = f32[4,8]{1,0} custom-call(%dot), custom_call_target="tpu_custom_call"
}
ENTRY %main (table: f32[1000,8]) -> f32[4,8] {
  %table = f32[1000,8]{1,0} parameter(0)
  %ahead = (f32[1000,8]{1,0}, u32[]) copy-start(%table)
  %taken = f32[4,8]{1,0} fusion(%table), kind=kCustom, calls=%rows
  ROOT %loop = (s32[], f32[4,8]{1,0}) while(%taken), condition=%test, body=%layer
}
"""


def test_loops_multiply_and_nothing_goes_unseen():
    gather, product, exchange, kernel = Program(PROGRAM, bytes_per_cycle=1.7).operations()
    assert (gather.estimated_by, gather.cycles) == ("bytes", pytest.approx(2 * 4 * 8 * 4))
    assert product[:3] == ("mlp/dot", 1200, "compiler")
    assert exchange.exchanged_bytes == 12 * (4 * 8 * 2 + 2 * 4)
    assert kernel.estimated_by == "nothing"
