// RUN: torchloom-opt %s --loom-prepare-weights --dce | FileCheck %s
// RUN: torchloom-opt %s --convert-linalg-to-loops | torchloom-opt | FileCheck %s --check-prefix LOOPS
// RUN: torchloom-opt %s --loom-prepare-weights | sed 's/loom.prepared 0/loom.prepared 1/' | not torchloom-opt 2>&1 | FileCheck %s --check-prefix BAD

// The large result is prepared, and the small one is folded.
// CHECK-LABEL: func.func @main
// CHECK-NEXT: %[[LARGE:.*]] = loom.prepared 0 : tensor<4096xf32>
// CHECK-NEXT: %[[SMALL:.*]] = arith.constant dense<-3.000000e+00> : tensor<300xf32>
// CHECK-NEXT: return %[[LARGE]], %[[SMALL]]
// CHECK: func.func private @torchloom.prepare() -> tensor<4096xf32>
// CHECK: arith.negf

// LOOPS-LABEL: func.func @main
// LOOPS: memref.get_global @prepared_0
// LOOPS: func.func private @torchloom.prepare() {
// LOOPS: memref.get_global @prepared_0
// LOOPS: func.call

// BAD: error: {{.*}}must name a result of @torchloom.prepare that has its type
#each = affine_map<(i) -> (i)>
func.func @main() -> (tensor<4096xf32>, tensor<300xf32>) {
  %large = arith.constant dense<2.0> : tensor<4096xf32>
  %small = arith.constant dense<3.0> : tensor<300xf32>
  %empty = tensor.empty() : tensor<4096xf32>
  %0 = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel"]} ins(%large : tensor<4096xf32>) outs(%empty : tensor<4096xf32>) {
  ^bb0(%x: f32, %unused: f32):
    %y = arith.negf %x : f32
    linalg.yield %y : f32
  } -> tensor<4096xf32>
  %short = tensor.empty() : tensor<300xf32>
  %1 = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel"]} ins(%small : tensor<300xf32>) outs(%short : tensor<300xf32>) {
  ^bb0(%x: f32, %unused: f32):
    %y = arith.negf %x : f32
    linalg.yield %y : f32
  } -> tensor<300xf32>
  return %0, %1 : tensor<4096xf32>, tensor<300xf32>
}
