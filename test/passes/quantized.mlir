// RUN: torchloom-opt %s --torch-keep-integers --torch-requantize | FileCheck %s
// RUN: torchloom-opt %s --torch-keep-integers --torch-requantize --torch-choose-signs --dce | FileCheck %s --check-prefix SIGNS
// RUN: torchloom-opt %s --torch-backend-to-loom-pipeline --loom-pack-weights | FileCheck %s --check-prefix PACKED
// RUN: torchloom-opt %s --torch-backend-to-loom-pipeline --loom-to-loops-pipeline | torchloom-opt | FileCheck %s --check-prefix LOOPS

!floats = !torch.vtensor<[5,8],f32>
!bytes = !torch.vtensor<[5,8],si8>
!sums = !torch.vtensor<[5,2],f32>
!result = !torch.vtensor<[5,2],si8>
!scale = !torch.vtensor<[],f32>
!zero = !torch.vtensor<[],si8>

module attributes {torchloom.target = "x86-64-v4-vnni"} {
  // The product takes the bytes. The ReLU becomes the lower limit, which is the zero point.
  // CHECK:      %[[X:.*]] = torch.operator "torch.torchloom.quantize"(%arg0
  // CHECK-NOT:  dequantize
  // CHECK:      %[[SUMS:.*]] = torch.operator "torch.torchloom.integer_matmul"(%[[X]], {{.*}} -> !torch.vtensor<[5,2],si32>
  // CHECK-NEXT: %[[SCALED:.*]] = torch.operator "torch.torchloom.dequantize"(%[[SUMS]]
  // CHECK-NEXT: torch.operator "torch.torchloom.quantize"(%[[SCALED]], %{{.*}}, %{{.*}}, %int3{{.*}}, %int127

  // SIGNS:      %[[X:.*]] = torch.operator "torch.torchloom.quantize"(%arg0, {{.*}} -> !torch.vtensor<[5,8],ui8>
  // SIGNS:      "torch.torchloom.integer_matmul"(%[[X]]

  // PACKED:     loom.convolution unsigned {{.*}} : tensor<8x5xi8>, tensor<1x1x1x2x8x4xi8>)

  // LOOPS:      loom.dot unsigned {{.*}} : vector<8xi32>, vector<4xi8>, vector<32xi8>
  func.func @layer(%arg0: !floats) -> !result {
    %scale = torch.vtensor.literal(dense<0.125> : tensor<f32>) : !scale
    %three = torch.vtensor.literal(dense<3> : tensor<si8>) : !zero
    %zero = torch.vtensor.literal(dense<0> : tensor<si8>) : !zero
    %weights = torch.vtensor.literal(dense<[[1, 2], [3, 4], [5, 6], [7, 8], [9, 8], [7, 6], [5, 4], [3, 2]]> : tensor<8x2xsi8>) : !torch.vtensor<[8,2],si8>
    %lowest = torch.constant.int -128
    %highest = torch.constant.int 127
    %false = torch.constant.bool false
    %0 = torch.operator "torch.torchloom.quantize"(%arg0, %scale, %three, %lowest, %highest, %false) : (!floats, !scale, !zero, !torch.int, !torch.int, !torch.bool) -> !bytes
    %1 = torch.operator "torch.torchloom.dequantize"(%0, %scale, %three) : (!bytes, !scale, !zero) -> !floats
    %2 = torch.operator "torch.torchloom.dequantize"(%weights, %scale, %zero) : (!torch.vtensor<[8,2],si8>, !scale, !zero) -> !torch.vtensor<[8,2],f32>
    %3 = torch.aten.matmul %1, %2 : !floats, !torch.vtensor<[8,2],f32> -> !sums
    %4 = torch.aten.relu %3 : !sums -> !sums
    %5 = torch.operator "torch.torchloom.quantize"(%4, %scale, %three, %lowest, %highest, %false) : (!sums, !scale, !zero, !torch.int, !torch.int, !torch.bool) -> !result
    return %5 : !result
  }
}
