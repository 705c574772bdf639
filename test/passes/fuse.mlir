// RUN: torchloom-opt %s --loom-fuse | FileCheck %s

#same = affine_map<(i) -> (i)>

// CHECK: %[[KERNEL:.*]] = scf.execute_region
// CHECK-NOT: scf.execute_region
// CHECK: arith.mulf
// CHECK-NOT: scf.execute_region
// CHECK: arith.addf
// CHECK: scf.yield
// CHECK-NEXT: }
// CHECK-NEXT: return %[[KERNEL]]
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %out = tensor.empty() : tensor<4xf32>
  %0 = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%x : tensor<4xf32>) outs(%out : tensor<4xf32>) {
  ^bb0(%a: f32, %unused: f32):
    %b = arith.mulf %a, %a : f32
    linalg.yield %b : f32
  } -> tensor<4xf32>
  %1 = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%0 : tensor<4xf32>) outs(%out : tensor<4xf32>) {
  ^bb0(%a: f32, %unused: f32):
    %b = arith.addf %a, %a : f32
    linalg.yield %b : f32
  } -> tensor<4xf32>
  return %1 : tensor<4xf32>
}
