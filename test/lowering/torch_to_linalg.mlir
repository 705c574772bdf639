// RUN: torchloom-opt %s --convert-torch-to-loom | FileCheck %s --check-prefixes CHECK,LOOM
// RUN: torchloom-opt %s --torch-backend-to-loom-pipeline | FileCheck %s --check-prefixes CHECK,LOOM
// RUN: torchloom-opt %s --convert-torch-to-linalg | FileCheck %s --check-prefixes CHECK,LINALG
// RUN: torchloom-opt %s --torch-backend-to-linalg-on-tensors-backend-pipeline | FileCheck %s --check-prefixes CHECK,LINALG

// CHECK-LABEL: func.func @pool
// CHECK-SAME: tensor<2x3x8x8xf32>) -> tensor<2x3x8x8xf32>
// LOOM: loom.separable "sum" [#loom.axis<dim = 2, taps = 3, padding = 1>, #loom.axis<dim = 3, taps = 3, padding = 1>]
// LINALG-NOT: loom.separable
// LINALG: linalg.generic {{.*}} "reduction"]
// LINALG-NOT: loom.separable
// CHECK: arith.divf
func.func @pool(%x: !torch.vtensor<[2,3,8,8],f32>) -> !torch.vtensor<[2,3,8,8],f32> {
  %int1 = torch.constant.int 1
  %int3 = torch.constant.int 3
  %false = torch.constant.bool false
  %none = torch.constant.none
  %kernel = torch.prim.ListConstruct %int3, %int3 : (!torch.int, !torch.int) -> !torch.list<int>
  %stride = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %padding = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.avg_pool2d %x, %kernel, %stride, %padding, %false, %false, %none : !torch.vtensor<[2,3,8,8],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.bool, !torch.none -> !torch.vtensor<[2,3,8,8],f32>
  return %0 : !torch.vtensor<[2,3,8,8],f32>
}

// CHECK-LABEL: func.func @bytes_and_numbers
// CHECK-SAME: tensor<?xi8> {torchloom.unsigned}, %{{.*}}: tensor<f64> {torchloom.scalar}) -> tensor<?xf32>
// CHECK: arith.uitofp
// CHECK: arith.mulf
func.func @bytes_and_numbers(%x: !torch.vtensor<[?],ui8>, %scale: !torch.float) -> !torch.vtensor<[?],f32> {
  %0 = torch.aten.mul.Scalar %x, %scale : !torch.vtensor<[?],ui8>, !torch.float -> !torch.vtensor<[?],f32>
  return %0 : !torch.vtensor<[?],f32>
}

// CHECK-LABEL: func.func @checked_at_run_time
// CHECK-SAME: tensor<?xf32>) -> tensor<4xf32>
// CHECK: tensor.dim
// CHECK: cf.assert {{.*}} the result is declared as
func.func @checked_at_run_time(%x: !torch.vtensor<[?],f32>) -> !torch.vtensor<[4],f32> {
  %0 = torch.tensor_static_info_cast %x : !torch.vtensor<[?],f32> to !torch.vtensor<[4],f32>
  return %0 : !torch.vtensor<[4],f32>
}
