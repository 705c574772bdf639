// RUN: torchloom-opt %s --loom-fold-constants --dce | FileCheck %s
// RUN: torchloom-opt --loom-fold-constants='max-elements=7 max-cheap-elements=7' %s | FileCheck %s --check-prefix LIMITED
// RUN: torchloom-opt %s --pass-pipeline='builtin.module(loom-fold-constants{max-elements=8 max-cheap-elements=8}, dce)' | FileCheck %s

// CHECK-LABEL: func.func @branch
// CHECK-NEXT: scf.if
// CHECK-NEXT: %[[COUNTS:.*]] = arith.constant dense<[0, 1, 2, 3, 4, 5, 6, 7]>
// CHECK-NEXT: scf.yield %[[COUNTS]]
// LIMITED: linalg.generic
func.func @branch(%c: i1, %x: tensor<8xi64>) -> tensor<8xi64> {
  %out = tensor.empty() : tensor<8xi64>
  %0 = scf.if %c -> (tensor<8xi64>) {
    %1 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} outs(%out : tensor<8xi64>) {
    ^bb0(%unused: i64):
      %i = linalg.index 0 : index
      %count = arith.index_cast %i : index to i64
      linalg.yield %count : i64
    } -> tensor<8xi64>
    scf.yield %1 : tensor<8xi64>
  } else {
    scf.yield %x : tensor<8xi64>
  }
  return %0 : tensor<8xi64>
}

// A read out of bounds is no error in a branch, which may never run.
// CHECK-LABEL: func.func @guarded
// CHECK: tensor.extract
func.func @guarded(%c: i1, %x: f32) -> f32 {
  %table = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %five = arith.constant 5 : index
  %0 = scf.if %c -> (f32) {
    %1 = tensor.extract %table[%five] : tensor<2xf32>
    scf.yield %1 : f32
  } else {
    scf.yield %x : f32
  }
  return %0 : f32
}
