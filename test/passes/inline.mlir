// RUN: torchloom-opt %s --split-input-file --verify-diagnostics --inline | FileCheck %s

// CHECK-LABEL: func.func @outer(%x:
// CHECK-NEXT: %[[A:.*]] = torch.aten.neg %x
// CHECK-NEXT: %[[B:.*]] = torch.aten.neg %[[A]]
// CHECK-NEXT: return %[[B]], %x
// CHECK-NOT: func.func private
func.func @outer(%x: !torch.vtensor) -> (!torch.vtensor, !torch.vtensor) {
  %0:2 = call @twice(%x) : (!torch.vtensor) -> (!torch.vtensor, !torch.vtensor)
  return %0#0, %0#1 : !torch.vtensor, !torch.vtensor
}
func.func private @twice(%x: !torch.vtensor) -> (!torch.vtensor, !torch.vtensor) {
  %0 = call @once(%x) : (!torch.vtensor) -> !torch.vtensor
  %1 = call @once(%0) : (!torch.vtensor) -> !torch.vtensor
  return %1, %x : !torch.vtensor, !torch.vtensor
}
func.func private @once(%x: !torch.vtensor) -> !torch.vtensor {
  %0 = torch.aten.neg %x : !torch.vtensor -> !torch.vtensor
  return %0 : !torch.vtensor
}

// -----

func.func @forever(%x: !torch.vtensor) -> !torch.vtensor {
  // expected-error @+1 {{of @forever is recursive}}
  %0 = call @forever(%x) : (!torch.vtensor) -> !torch.vtensor
  return %0 : !torch.vtensor
}

// -----

func.func private @elsewhere(!torch.vtensor) -> !torch.vtensor
func.func @main(%x: !torch.vtensor) -> !torch.vtensor {
  // expected-error @+1 {{needs a body for @elsewhere}}
  %0 = call @elsewhere(%x) : (!torch.vtensor) -> !torch.vtensor
  return %0 : !torch.vtensor
}

// -----

func.func private @pair(%x: !torch.vtensor, %y: !torch.vtensor) -> !torch.vtensor {
  return %y : !torch.vtensor
}
func.func @main(%x: !torch.vtensor) -> !torch.vtensor {
  // expected-error @+1 {{'func.call'}}
  %0 = call @pair(%x) : (!torch.vtensor) -> !torch.vtensor
  return %0 : !torch.vtensor
}
