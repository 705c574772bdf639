// RUN: torchloom-opt %s --torch-refine-shapes | FileCheck %s
// RUN: torchloom-opt %s --torch-shape-refinement-pipeline | FileCheck %s

// CHECK-LABEL: func.func @rank_and_sizes
// CHECK-SAME: -> !torch.vtensor<[1,64,8,8],f32> {
// CHECK: torch.aten.upsample_nearest2d {{.*}} -> !torch.vtensor<[1,64,8,8],f32>
// CHECK: return {{.*}} : !torch.vtensor<[1,64,8,8],f32>
func.func @rank_and_sizes(%x: !torch.vtensor<[1,64,4,4],f32>) -> !torch.vtensor<*,f32> {
  %int8 = torch.constant.int 8
  %none = torch.constant.none
  %size = torch.prim.ListConstruct %int8, %int8 : (!torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.upsample_nearest2d %x, %size, %none, %none : !torch.vtensor<[1,64,4,4],f32>, !torch.list<int>, !torch.none, !torch.none -> !torch.vtensor<*,f32>
  return %0 : !torch.vtensor<*,f32>
}

// CHECK-LABEL: func.func @rank_from_the_op
// CHECK-SAME: -> !torch.vtensor<[?,?,8,8],f32> {
func.func @rank_from_the_op(%x: !torch.vtensor<*,f32>) -> !torch.vtensor<*,f32> {
  %int8 = torch.constant.int 8
  %none = torch.constant.none
  %size = torch.prim.ListConstruct %int8, %int8 : (!torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.upsample_nearest2d %x, %size, %none, %none : !torch.vtensor<*,f32>, !torch.list<int>, !torch.none, !torch.none -> !torch.vtensor<*,f32>
  return %0 : !torch.vtensor<*,f32>
}

// CHECK-LABEL: func.func @dtype_and_dynamic_size
// CHECK-SAME: -> !torch.vtensor<[?,3],f32> {
func.func @dtype_and_dynamic_size(%x: !torch.vtensor<[?,1],ui8>, %y: !torch.vtensor<[3],f32>) -> !torch.vtensor {
  %0 = torch.aten.mul.Tensor %x, %y : !torch.vtensor<[?,1],ui8>, !torch.vtensor<[3],f32> -> !torch.vtensor
  return %0 : !torch.vtensor
}

// CHECK-LABEL: func.func @through_a_cast
// CHECK-SAME: -> !torch.vtensor<[3,2],f32> {
func.func @through_a_cast(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<*,f32> {
  %0 = torch.tensor_static_info_cast %x : !torch.vtensor<[2,3],f32> to !torch.vtensor<*,f32>
  %1 = torch.aten.t %0 : !torch.vtensor<*,f32> -> !torch.vtensor<*,f32>
  return %1 : !torch.vtensor<*,f32>
}

// CHECK-LABEL: func.func @through_numbers
// CHECK-SAME: -> !torch.vtensor<[6],f32> {
func.func @through_numbers(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<*,f32> {
  %sizes = torch.aten.size %x : !torch.vtensor<[2,3],f32> -> !torch.list<int>
  %rows, %columns = torch.prim.ListUnpack %sizes : !torch.list<int> -> !torch.int, !torch.int
  %count = torch.aten.mul.int %rows, %columns : !torch.int, !torch.int -> !torch.int
  %shape = torch.prim.ListConstruct %count : (!torch.int) -> !torch.list<int>
  %0 = torch.aten.view %x, %shape : !torch.vtensor<[2,3],f32>, !torch.list<int> -> !torch.vtensor<*,f32>
  return %0 : !torch.vtensor<*,f32>
}

// CHECK-LABEL: func.func @past_an_unknown_op
// CHECK-SAME: -> !torch.vtensor<[5,?],f32> {
func.func @past_an_unknown_op(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<*,f32> {
  %0 = torch.aten.unheard_of %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<[5,?],f32>
  %1 = torch.aten.relu %0 : !torch.vtensor<[5,?],f32> -> !torch.vtensor<*,f32>
  return %1 : !torch.vtensor<*,f32>
}
