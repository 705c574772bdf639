// RUN: not torchloom-opt %s --split-input-file --torch-refine-shapes 2> %t | FileCheck %s --check-prefix OUTPUT
// RUN: FileCheck %s --input-file %t
// RUN: not torchloom-opt %s --split-input-file --torch-refine-shapes --verify-diagnostics 2>&1 \
// RUN:   | FileCheck %s --check-prefix VERIFY

// CHECK-NOT: Traceback
func.func @misspelled(%x: !torch.vtensor<[2],f32>) {
  // CHECK: diagnostics.mlir:10:24: error: use of undeclared value %y
  // VERIFY: diagnostics.mlir:10:24: error: unexpected error: use of undeclared value %y
  %0 = torch.aten.relu %y : !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  return
}

// -----

// A later part keeps the line numbers of the file.
func.func @conflicting(%x: !torch.vtensor<[2],f32>) {
  // CHECK: diagnostics.mlir:20:3: error: 'torch.aten.relu': the result is declared as
  // expected-error-re @+1 {{declared as {{.*}}, but is}}
  %0 = torch.aten.relu %x : !torch.vtensor<[2],f32> -> !torch.vtensor<[3],f32>
  return
}
// CHECK-NOT: Traceback

// -----

// OUTPUT: func.func @sound
// VERIFY-NOT: declared as
// VERIFY: diagnostics.mlir:30:4: error: expected error "a fault" was not produced
// expected-error @below {{a fault}}
func.func @sound() {
  return
}
