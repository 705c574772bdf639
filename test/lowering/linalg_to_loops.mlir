// RUN: torchloom-opt %s --convert-linalg-to-loops | FileCheck %s --check-prefixes CHECK,APART
// RUN: torchloom-opt %s --loom-to-loops-pipeline | torchloom-opt | FileCheck %s --check-prefixes CHECK,FUSED

#same = affine_map<(i) -> (i)>

// CHECK: func.func @main(%{{.*}}: memref<4096xf32>) -> memref<4096xf32>
// APART: func.call
// APART: func.call
// FUSED: func.call
// FUSED-NOT: func.call
// CHECK: return
// CHECK-NOT: linalg.
// CHECK: vector.load
// CHECK: arith.mulf {{.*}} : vector<{{[0-9]+}}xf32>
// CHECK: arith.addf {{.*}} : vector<{{[0-9]+}}xf32>
// CHECK: vector.store
// CHECK-NOT: linalg.
func.func @main(%x: tensor<4096xf32>) -> tensor<4096xf32> {
  %out = tensor.empty() : tensor<4096xf32>
  %0 = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%x : tensor<4096xf32>) outs(%out : tensor<4096xf32>) {
  ^bb0(%a: f32, %unused: f32):
    %b = arith.mulf %a, %a : f32
    linalg.yield %b : f32
  } -> tensor<4096xf32>
  %1 = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%0 : tensor<4096xf32>) outs(%out : tensor<4096xf32>) {
  ^bb0(%a: f32, %unused: f32):
    %b = arith.addf %a, %a : f32
    linalg.yield %b : f32
  } -> tensor<4096xf32>
  return %1 : tensor<4096xf32>
}
