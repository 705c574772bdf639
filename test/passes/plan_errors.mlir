// RUN: torchloom-opt %s --split-input-file --verify-diagnostics --loom-to-plans-pipeline

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{the plan needs 2 tile sizes, not 1}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<separable<tile = [4], lanes = 8, passes = [sliding<dim = 1>]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{the plan needs a tile size and a multiple above 0 for axis 0}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<separable<tile = [0, 16], lanes = 8, passes = [sliding<dim = 1>]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{the plan needs lanes to be one of 4, 8, 16, not 5}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<separable<tile = [4, 16], lanes = 5, passes = [sliding<dim = 1>]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{the plan needs a pass by sliding, bands, pairs or diagonals for axis 1}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<separable<tile = [4, 16], lanes = 8, passes = [rows<dim = 1>]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{the plan needs one pass for each of [1]}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<separable<tile = [4, 16], lanes = 8, passes = []>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{there is no size 'height'}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<separable<tile = ["height", 16], lanes = 8, passes = [sliding<dim = 1>]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<?x32xf32>, %out: tensor<?x16xf32>) -> tensor<?x16xf32> {
  // expected-error @+1 {{the plan needs a last alternative without a 'when'}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<?x32xf32>) outs(%out : tensor<?x16xf32>) {torchloom.plan = #loom.plan<separable<when = "size0 > 4", tile = [4, 16], lanes = 8, passes = [sliding<dim = 1>]>>} -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{a pointwise plan cannot be for a kernel with a loom.separable}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<pointwise<tile = [4], lanes = 8, loops = [[0, 1]]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{this target has no grid plans}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<grid<loops = [[0, 1]], threads = 32>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{separable has no field 'tiles'}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<separable<tiles = [4, 16], lanes = 8, passes = [sliding<dim = 1>]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{separable needs the field 'lanes'}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<separable<tile = [4, 16], passes = [sliding<dim = 1>]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{"in1 // 0" divides by 0}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<separable<tile = ["in1 // 0", 16], lanes = 8, passes = [sliding<dim = 1>]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{needs one of the operators}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<separable<tile = ["in1 % 2", 16], lanes = 8, passes = [sliding<dim = 1>]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{expected ']' before the field 'lanes'}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plan = #loom.plan<separable<tile = [4, 16, lanes = 8, passes = [sliding<dim = 1>]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: tensor<32x32xf32>, %out: tensor<32x16xf32>) -> tensor<32x16xf32> {
  // expected-error @+1 {{has a plan named 'torchloom.plans'}}
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<32x32xf32>) outs(%out : tensor<32x16xf32>) {torchloom.plans = #loom.plan<separable<tile = [0, 16], lanes = 8, passes = [sliding<dim = 1>]>>} -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}

// -----

func.func @main(%x: !torch.vtensor<[32],f32>) -> !torch.vtensor<[32],f32> {
  // expected-error @+1 {{cannot have a plan}}
  %y = torch.aten.relu %x {torchloom.plan = #loom.plan<pointwise<tile = [4], lanes = 8, loops = [[0]]>>} : !torch.vtensor<[32],f32> -> !torch.vtensor<[32],f32>
  return %y : !torch.vtensor<[32],f32>
}
