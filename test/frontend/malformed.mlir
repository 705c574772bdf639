// RUN: torchloom-opt %s --split-input-file --verify-diagnostics

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  // expected-error @below {{use of undeclared value %y}}
  %0 = torch.aten.relu %y : !torch.vtensor<[2,3],f32> -> !torch.vtensor<*,f32>
  return
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  // expected-error @below {{use of undeclared value %0}}
  %0 = torch.aten.relu %0 : !torch.vtensor<*,f32> -> !torch.vtensor<*,f32>
  return
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  // expected-error @below {{operand is used with type !torch.vtensor<[9],f32>}}
  %0 = torch.aten.relu %x : !torch.vtensor<[9],f32> -> !torch.vtensor<*,f32>
  return
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  // expected-error @below {{Expected ':'}}
  %0 = torch.aten.relu %x !torch.vtensor<[2,3],f32> -> !torch.vtensor<*,f32>
  return
}

// -----

// expected-error @below {{element type 'f31' is not one of}}
func.func @main(%x: !torch.vtensor<[2],f31>) {
  return
}

// -----

// expected-error @below {{or '?' as a size}}
func.func @main(%x: !torch.vtensor<[-1],f32>) {
  return
}

// -----

// expected-error @below {{'integer' is not a torch type}}
func.func @main(%x: !torch.list<integer>) {
  return
}

// -----

// expected-error @below {{'torch.tensor' is not supported}}
func.func @main(%x: !torch.tensor) {
  return
}

// -----

func.func @main() {
  // expected-error @below {{does not fit in 64 bits}}
  %0 = torch.constant.int 9223372036854775808
  return
}

// -----

func.func @main(%c: !torch.bool) {
  // expected-error @below {{'torch.prim.If' op needs 2 regions ending in 'torch.prim.If.yield'}}
  torch.prim.If %c -> () {
    torch.prim.If.yield
  } else {
  }
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @below {{tosa.abs is not supported}}
  %0 = tosa.abs %x : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main() {
  // expected-error @below {{resource '__elided__' was left out of the text}}
  %0 = torch.vtensor.literal(dense_resource<__elided__> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  return
}
