// RUN: torchloom-opt %s --loom-nest-concats --loom-fuse | FileCheck %s
// RUN: torchloom-opt %s --loom-to-loops-pipeline --verify-diagnostics

#same = affine_map<(i) -> (i)>

// Ops fuse within a branch. What the branch reads from outside is a kernel of its own.
// CHECK: %[[OUTSIDE:.*]] = scf.execute_region
// CHECK: arith.mulf
// CHECK: scf.if
// CHECK-NEXT: %[[INSIDE:.*]] = scf.execute_region
// CHECK-NEXT: linalg.generic {{.*}} ins(%[[OUTSIDE]] :
// CHECK-NOT: scf.execute_region
// CHECK: arith.subf
// CHECK: scf.yield %[[INSIDE]]
func.func @main(%flag: tensor<i1>, %x: tensor<8xf32>) -> tensor<8xf32> {
  %c = tensor.extract %flag[] : tensor<i1>
  %out = tensor.empty() : tensor<8xf32>
  %square = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%x : tensor<8xf32>) outs(%out : tensor<8xf32>) {
  ^bb0(%a: f32, %unused: f32):
    %b = arith.mulf %a, %a : f32
    linalg.yield %b : f32
  } -> tensor<8xf32>
  // expected-error @+1 {{'scf.if' is not supported on tensors}}
  %y = scf.if %c -> (tensor<8xf32>) {
    %0 = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%square : tensor<8xf32>) outs(%out : tensor<8xf32>) {
    ^bb0(%a: f32, %unused: f32):
      %b = arith.addf %a, %a : f32
      linalg.yield %b : f32
    } -> tensor<8xf32>
    %1 = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%0 : tensor<8xf32>) outs(%out : tensor<8xf32>) {
    ^bb0(%a: f32, %unused: f32):
      %b = arith.subf %a, %a : f32
      linalg.yield %b : f32
    } -> tensor<8xf32>
    scf.yield %1 : tensor<8xf32>
  } else {
    scf.yield %x : tensor<8xf32>
  }
  return %y : tensor<8xf32>
}
