// RUN: torchloom-opt %s --torch-keep-order | FileCheck %s

// CHECK-LABEL: @only_before_a_rounding
// CHECK: torch.aten.neg %{{.*}} {torchloom.rounded}
// CHECK: torch.aten.abs %{{.*}} {torchloom.rounded}
// CHECK-NOT: torchloom.rounded
func.func @only_before_a_rounding(%x: !torch.vtensor<[4],f32>) -> (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>) {
  %0 = torch.aten.neg %x : !torch.vtensor<[4],f32> -> !torch.vtensor<[4],f32>
  %1 = torch.aten.abs %0 : !torch.vtensor<[4],f32> -> !torch.vtensor<[4],f32>
  %2 = torch.aten.exp %0 : !torch.vtensor<[4],f32> -> !torch.vtensor<[4],f32>
  %3 = torch.aten.floor %1 : !torch.vtensor<[4],f32> -> !torch.vtensor<[4],f32>
  %4 = torch.aten.sin %3 : !torch.vtensor<[4],f32> -> !torch.vtensor<[4],f32>
  return %2, %4 : !torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>
}
