// RUN: torchloom-opt -torch-refine-shapes -o %t < %s
// RUN: FileCheck %s --check-prefix REFINED --input-file %t
// RUN: torchloom-opt %s --pass-pipeline='builtin.module(func.func(torch-decompose-complex-ops), dce)' \
// RUN:   --mlir-print-ir-after-all -o %t 2>&1 | FileCheck %s --check-prefix AFTER
// RUN: torchloom-opt --help | FileCheck %s --check-prefix HELP
// RUN: not torchloom-opt %s --pass-pipeline='builtin.module(nonsense)' 2>&1 | FileCheck %s --check-prefix UNKNOWN

// REFINED: func.func @main({{.*}}) -> !torch.vtensor<[3,2],f32>

// AFTER: IR Dump After torch-decompose-complex-ops
// AFTER: torch.aten.relu
// AFTER: torch.aten.permute
// AFTER: IR Dump After dce
// AFTER-NOT: torch.aten.relu
// AFTER: torch.aten.permute

// HELP: --split-input-file
// HELP: passes:
// HELP: --torch-decompose-complex-ops
// HELP: pipelines:
// HELP: --torch-backend-to-linalg-on-tensors-backend-pipeline

// UNKNOWN: 'nonsense' is not a pass; see --help

func.func @main(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<*,f32> {
  %unused = torch.aten.relu %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<*,f32>
  %0 = torch.aten.t %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<*,f32>
  return %0 : !torch.vtensor<*,f32>
}
