// RUN: torchloom-opt %s --torch-decompose-complex-ops | FileCheck %s

// CHECK-LABEL: func.func @transpose
// CHECK: %[[Y:.*]] = torch.aten.permute %x, {{.*}} -> !torch.vtensor<[3,2],f32>
// CHECK-NEXT: return %[[Y]]
func.func @transpose(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<[3,2],f32> {
  %0 = torch.aten.t %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<[3,2],f32>
  return %0 : !torch.vtensor<[3,2],f32>
}

// CHECK-LABEL: func.func @copy
// CHECK-NEXT: return %x
func.func @copy(%x: !torch.vtensor<[2],f32>) -> !torch.vtensor<[2],f32> {
  %0 = torch.aten.detach %x : !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  return %0 : !torch.vtensor<[2],f32>
}

// CHECK-LABEL: func.func @declared_size_is_kept
// CHECK: torch.tensor_static_info_cast {{.*}} : !torch.vtensor<[3,?],f32> to !torch.vtensor<[3,5],f32>
func.func @declared_size_is_kept(%x: !torch.vtensor<[?,3],f32>) -> !torch.vtensor<[3,5],f32> {
  %0 = torch.aten.t %x : !torch.vtensor<[?,3],f32> -> !torch.vtensor<[3,5],f32>
  return %0 : !torch.vtensor<[3,5],f32>
}

// CHECK-LABEL: func.func @waits_for_a_rank
// CHECK-NEXT: torch.aten.t %x
func.func @waits_for_a_rank(%x: !torch.vtensor<*,f32>) -> !torch.vtensor<*,f32> {
  %0 = torch.aten.t %x : !torch.vtensor<*,f32> -> !torch.vtensor<*,f32>
  return %0 : !torch.vtensor<*,f32>
}
