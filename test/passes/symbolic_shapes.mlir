// RUN: torchloom-opt %s --split-input-file --verify-diagnostics --torch-check-symbolic-shapes | FileCheck %s

// The sum waits for its terms. What follows from the ops needs no check.
// CHECK-LABEL: func.func @sum_first
// CHECK-NOT: symbolic
// CHECK: "arg1.size(0) must be at least 3"
// CHECK: "arg1.size(0) must be at most 9"
// CHECK: "arg1.size(0) must have the form 2*k + 1"
// CHECK: "arg0.size(0) must be at least {{.*}}"
// CHECK-NOT: torch.runtime.assert
// CHECK: torch.aten.relu
// CHECK-NEXT: return
func.func @sum_first(%x: !torch.vtensor<[?],f32>, %y: !torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32> {
  %k = torch.symbolic_int "k" {min_val = 1, max_val = 4} : !torch.int
  %n = torch.symbolic_int "n" {min_val = 2, max_val = 9223372036854775807} : !torch.int
  torch.bind_symbolic_shape %x, [%k, %n], affine_map<()[s0, s1] -> (s0 + s1)> : !torch.vtensor<[?],f32>
  torch.bind_symbolic_shape %y, [%k], affine_map<()[s0] -> (s0 * 2 + 1)> : !torch.vtensor<[?],f32>
  %0 = torch.aten.relu %y : !torch.vtensor<[?],f32> -> !torch.vtensor<[?],f32>
  torch.bind_symbolic_shape %0, [%k], affine_map<()[s0] -> (s0 * 2 + 1)> : !torch.vtensor<[?],f32>
  return %0 : !torch.vtensor<[?],f32>
}

// -----

func.func @out_of_range(%x: !torch.vtensor<[12],f32>) {
  %n = torch.symbolic_int "n" {min_val = 2, max_val = 8} : !torch.int
  // expected-error @+1 {{12 must be at most 8}}
  torch.bind_symbolic_shape %x, [%n], affine_map<()[s0] -> (s0)> : !torch.vtensor<[12],f32>
  return
}

// -----

func.func @other_rank(%x: !torch.vtensor<[?],f32>) {
  %n = torch.symbolic_int "n" {min_val = 2, max_val = 8} : !torch.int
  // expected-error @+1 {{needs 1 sizes, but has 2}}
  torch.bind_symbolic_shape %x, [%n], affine_map<()[s0] -> (s0, 3)> : !torch.vtensor<[?],f32>
  return
}
