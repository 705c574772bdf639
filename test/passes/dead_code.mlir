// RUN: torchloom-opt %s --dce | FileCheck %s

// CHECK-LABEL: func.func @torch_ops
// CHECK-NEXT: torch.aten.unheard_of_
// CHECK-NEXT: torch.runtime.assert
// CHECK-NEXT: return
func.func @torch_ops(%x: !torch.vtensor<[2],f32>, %holds: !torch.bool) {
  %0 = torch.aten.relu %x : !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  %1 = torch.aten.neg %0 : !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  %2 = torch.aten.unheard_of_ %x : !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  torch.runtime.assert %holds, "it must hold"
  return
}

// CHECK-LABEL: func.func @loops
// CHECK-NEXT: scf.if
// CHECK-NEXT: memref.store
func.func @loops(%x: memref<f32>, %a: f32, %c: i1) {
  %0 = arith.addf %a, %a : f32
  %1 = scf.if %c -> (f32) {
    %2 = memref.load %x[] : memref<f32>
    memref.store %a, %x[] : memref<f32>
    scf.yield %a : f32
  } else {
    scf.yield %a : f32
  }
  return
}
