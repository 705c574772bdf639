func.func @forward(%x: !torch.vtensor<[1,64,4,4],f32>) -> !torch.vtensor<*,f32> {
  %int8 = torch.constant.int 8
  %none = torch.constant.none
  %size = torch.prim.ListConstruct %int8, %int8 : (!torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.upsample_nearest2d %x, %size, %none, %none : !torch.vtensor<[1,64,4,4],f32>, !torch.list<int>, !torch.none, !torch.none -> !torch.vtensor<*,f32>
  return %0 : !torch.vtensor<*,f32>
}
