// RUN: torchloom-opt %s --canonicalize --cse --torch-fold-batch-norm --loom-nest-concats --loom-winograd --dce | FileCheck %s

// CHECK-LABEL: @no_ops
// CHECK-NEXT: return %arg0
func.func @no_ops(%arg0: !torch.vtensor<[2,?],f32>) -> !torch.vtensor<[2,?],f32> {
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %0 = torch.prim.ListConstruct %int0, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %1 = torch.aten.permute %arg0, %0 : !torch.vtensor<[2,?],f32>, !torch.list<int> -> !torch.vtensor<[2,?],f32>
  %2 = torch.aten.mul.Scalar %1, %int1 : !torch.vtensor<[2,?],f32>, !torch.int -> !torch.vtensor<[2,?],f32>
  return %2 : !torch.vtensor<[2,?],f32>
}

// A square keeps its shape when it is transposed, but not its elements.
// CHECK-LABEL: @transposed_square
// CHECK: torch.aten.permute
func.func @transposed_square(%arg0: !torch.vtensor<[2,2],f32>) -> !torch.vtensor<[2,2],f32> {
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %0 = torch.prim.ListConstruct %int1, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %1 = torch.aten.permute %arg0, %0 : !torch.vtensor<[2,2],f32>, !torch.list<int> -> !torch.vtensor<[2,2],f32>
  return %1 : !torch.vtensor<[2,2],f32>
}

// CHECK-LABEL: @computed_twice
// CHECK-NEXT: %[[RELU:.*]] = torch.aten.relu
// CHECK-NEXT: return %[[RELU]], %[[RELU]]
func.func @computed_twice(%arg0: !torch.vtensor<[2],f32>) -> (!torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>) {
  %0 = torch.aten.relu %arg0 : !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  %1 = torch.aten.relu %arg0 : !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  return %0, %1 : !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>
}

// Weight 3, mean 1 and variance 4 give weight 3 * 0.5 and bias -0.5.
// CHECK-LABEL: @batch_norm
// CHECK: %[[PLAIN:.*]] = torch.vtensor.literal(dense<3.000000e+00>
// CHECK: %[[SCALE:.*]] = torch.vtensor.literal(dense<5.000000e-01>
// CHECK: %[[WEIGHT:.*]] = torch.aten.mul.Tensor %[[PLAIN]], %[[SCALE]]
// CHECK: %[[BIAS:.*]] = torch.vtensor.literal(dense<-5.000000e-01>
// CHECK: %[[RESULT:.*]] = torch.aten.convolution %arg0, %[[WEIGHT]], %[[BIAS]]
// CHECK-NEXT: return %[[RESULT]]
!row = !torch.vtensor<[1,1,5],f32>
!one = !torch.vtensor<[1],f32>
func.func @batch_norm(%arg0: !row) -> !row {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %zero = torch.constant.float 0.0
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %zeros = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %weight = torch.vtensor.literal(dense<3.0> : tensor<1x1x1xf32>) : !torch.vtensor<[1,1,1],f32>
  %mean = torch.vtensor.literal(dense<1.0> : tensor<1xf32>) : !one
  %variance = torch.vtensor.literal(dense<4.0> : tensor<1xf32>) : !one
  %0 = torch.aten.convolution %arg0, %weight, %none, %ones, %zeros, %ones, %false, %zeros, %int1 : !row, !torch.vtensor<[1,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int -> !row
  %1:3 = torch.aten.native_batch_norm %0, %none, %none, %mean, %variance, %false, %zero, %zero : !row, !torch.none, !torch.none, !one, !one, !torch.bool, !torch.float, !torch.float -> !row, !torch.vtensor<[0],f32>, !torch.vtensor<[0],f32>
  return %1#0 : !row
}

// CHECK-LABEL: @growing
// CHECK-NEXT: %[[TWO:.*]] = tensor.concat dim(0) %a, %b
// CHECK-NEXT: tensor.concat dim(0) %[[TWO]], %c
func.func @growing(%a: tensor<1xf32>, %b: tensor<1xf32>, %c: tensor<1xf32>) -> (tensor<2xf32>, tensor<3xf32>) {
  %0 = tensor.concat dim(0) %a, %b : (tensor<1xf32>, tensor<1xf32>) -> tensor<2xf32>
  %1 = tensor.concat dim(0) %a, %b, %c : (tensor<1xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<3xf32>
  return %0, %1 : tensor<2xf32>, tensor<3xf32>
}

// CHECK-LABEL: @three_by_three
// CHECK: loom.convolution {{.*}} winograd(%{{.*}} : tensor<4x6x6x64x16xf32>)
func.func @three_by_three(%x: tensor<1x64x34x34xf32>) -> tensor<1x64x32x32xf32> {
  %weights = arith.constant dense<0.0> : tensor<1x1x4x3x3x64x16xf32>
  %empty = tensor.empty() : tensor<1x64x32x32xf32>
  %0 = loom.convolution [#loom.axis<dim = 2, taps = 3>, #loom.axis<dim = 3, taps = 3>] ins(%x, %weights : tensor<1x64x34x34xf32>, tensor<1x1x4x3x3x64x16xf32>) outs(%empty : tensor<1x64x32x32xf32>) -> tensor<1x64x32x32xf32>
  return %0 : tensor<1x64x32x32xf32>
}
