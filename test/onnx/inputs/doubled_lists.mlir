// As torch-mlir converts ONNX's pools: padding has the begins and then the ends, and an average's
// stride is followed by its dilation.
func.func @main(%image: !torch.vtensor<[1,2,7,9],f32>, %row: !torch.vtensor<[1,2,9],f32>)
    -> (!torch.vtensor<[1,2,6,4],f32>, !torch.vtensor<[1,2,9],f32>, !torch.vtensor<[1,2,8,4],f32>) {
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %true = torch.constant.bool true
  %false = torch.constant.bool false
  %none = torch.constant.none
  %ones = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %kernel = torch.prim.ListConstruct %int3, %int3 : (!torch.int, !torch.int) -> !torch.list<int>
  %stride = torch.prim.ListConstruct %int1, %int2 : (!torch.int, !torch.int) -> !torch.list<int>
  %dilated = torch.prim.ListConstruct %int1, %int2, %int2, %int1 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %padding = torch.prim.ListConstruct %int2, %int0, %int1, %int1 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %row_kernel = torch.prim.ListConstruct %int3 : (!torch.int) -> !torch.list<int>
  %row_padding = torch.prim.ListConstruct %int2, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.avg_pool2d %image, %kernel, %dilated, %padding, %false, %false, %none : !torch.vtensor<[1,2,7,9],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.bool, !torch.none -> !torch.vtensor<[1,2,6,4],f32>
  %1 = torch.aten.avg_pool1d %row, %row_kernel, %ones, %row_padding, %false, %true : !torch.vtensor<[1,2,9],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.bool -> !torch.vtensor<[1,2,9],f32>
  %2 = torch.aten.max_pool2d %image, %kernel, %stride, %padding, %ones, %false : !torch.vtensor<[1,2,7,9],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool -> !torch.vtensor<[1,2,8,4],f32>
  return %0, %1, %2 : !torch.vtensor<[1,2,6,4],f32>, !torch.vtensor<[1,2,9],f32>, !torch.vtensor<[1,2,8,4],f32>
}
