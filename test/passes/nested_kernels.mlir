// RUN: torchloom-opt %s --loom-nest-concats --loom-fuse | FileCheck %s
// RUN: torchloom-opt %s --loom-to-loops-pipeline | FileCheck %s --check-prefix LOOPS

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

// Both sides write straight into the result.
// LOOPS: memref.alloc() : memref<8xf32>
// LOOPS-NEXT: %[[RESULT:.*]] = memref.reinterpret_cast
// LOOPS: scf.if %{{.*}} {
// LOOPS-NEXT: func.call @{{.*}}, %[[RESULT]])
// LOOPS-NEXT: } else {
// LOOPS-NEXT: func.call @{{.*}}, %[[RESULT]])
func.func @main(%flag: tensor<i1>, %x: tensor<8xf32>) -> tensor<8xf32> {
  %c = tensor.extract %flag[] : tensor<i1>
  %out = tensor.empty() : tensor<8xf32>
  %square = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%x : tensor<8xf32>) outs(%out : tensor<8xf32>) {
  ^bb0(%a: f32, %unused: f32):
    %b = arith.mulf %a, %a : f32
    linalg.yield %b : f32
  } -> tensor<8xf32>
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
