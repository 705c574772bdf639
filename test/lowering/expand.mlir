// RUN: torchloom-opt %s --loom-expand | FileCheck %s

// One reduction for each axis, the last axis first.
// CHECK-NOT: loom.separable
// CHECK: linalg.generic {{.*}} "reduction"]} {{.*}} outs(%{{.*}} : tensor<8x3xf32>)
// CHECK: arith.addf
// CHECK: %[[Y:.*]] = linalg.generic {{.*}} "reduction"]} {{.*}} outs(%{{.*}} : tensor<4x3xf32>)
// CHECK: return %[[Y]]
func.func @main(%x: tensor<8x6xf32>) -> tensor<4x3xf32> {
  %out = tensor.empty() : tensor<4x3xf32>
  %0 = loom.separable "sum" [#loom.axis<dim = 0, taps = 2, stride = 2>, #loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<8x6xf32>) outs(%out : tensor<4x3xf32>) -> tensor<4x3xf32>
  return %0 : tensor<4x3xf32>
}
