// RUN: torchloom-opt %s --split-input-file --verify-diagnostics --torch-verify-backend-contract

func.func @main(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<[3,2],f32> {
  // expected-error @below {{'torch.aten.t' must be decomposed first}}
  %0 = torch.aten.t %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<[3,2],f32>
  return %0 : !torch.vtensor<[3,2],f32>
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<*,f32> {
  // expected-error @below {{the rank of the result of 'torch.aten.relu' is unknown}}
  %0 = torch.aten.relu %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<*,f32>
  return %0 : !torch.vtensor<*,f32>
}

// -----

// A function that has been lowered already is none of its business.
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  return %x : tensor<2xf32>
}

// -----

func.func @main(%c: i1, %x: !torch.vtensor<[2],f32>) {
  // expected-error @below {{'scf.if' is not supported}}
  scf.if %c {
    // expected-error @below {{'torch.aten.unheard_of' is not supported}}
    %0 = torch.aten.unheard_of %x : !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  }
  return
}
