// RUN: torchloom-opt %s --loom-fold-constants --dce | FileCheck %s

#same = affine_map<(i) -> (i)>

// CHECK: %[[SQUARES:.*]] = arith.constant dense<[1.000000e+00, 4.000000e+00, 9.000000e+00, 1.600000e+01]>
// CHECK-NEXT: %[[DOUBLED:.*]] = linalg.generic {{.*}} ins(%x :
// CHECK: return %[[SQUARES]], %[[DOUBLED]]
func.func @main(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %weights = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  %out = tensor.empty() : tensor<4xf32>
  %0 = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%weights : tensor<4xf32>) outs(%out : tensor<4xf32>) {
  ^bb0(%a: f32, %unused: f32):
    %b = arith.mulf %a, %a : f32
    linalg.yield %b : f32
  } -> tensor<4xf32>
  %1 = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%x : tensor<4xf32>) outs(%out : tensor<4xf32>) {
  ^bb0(%a: f32, %unused: f32):
    %b = arith.addf %a, %a : f32
    linalg.yield %b : f32
  } -> tensor<4xf32>
  return %0, %1 : tensor<4xf32>, tensor<4xf32>
}
