// RUN: torchloom-opt %s --mlir-print-op-generic -o %t
// RUN: FileCheck %s --check-prefix GENERIC --input-file %t
// RUN: torchloom-opt %t | FileCheck %s

// The forms of upstream ops that xDSL lacks, in MLIR's syntax.

// GENERIC: "scf.parallel"(%zero, %n, %four)
// GENERIC: "arith.cmpf"(%v, %v) <{predicate = 1 : i64}>

// CHECK: func.func @loops(%x: memref<?xf32>, %zero: index, %four: index, %n: index, %flag: i1) {
func.func @loops(%x: memref<?xf32>, %zero: index, %four: index, %n: index, %flag: i1) {
  // CHECK: scf.parallel (%i) = (%zero) to (%n) step (%four) {
  scf.parallel (%i) = (%zero) to (%n) step (%four) {
    // CHECK: %v = vector.load %x[%i] : memref<?xf32>, vector<4xf32>
    %v = vector.load %x[%i] : memref<?xf32>, vector<4xf32>
    // CHECK: %mask = arith.cmpf oeq, %v, %v : vector<4xf32>
    %mask = arith.cmpf oeq, %v, %v : vector<4xf32>
    // CHECK: %ints = arith.fptosi %v : vector<4xf32> to vector<4xi32>
    %ints = arith.fptosi %v : vector<4xf32> to vector<4xi32>
    // CHECK: %offsets = arith.extsi %ints : vector<4xi32> to vector<4xi64>
    %offsets = arith.extsi %ints : vector<4xi32> to vector<4xi64>
    // CHECK: %less = arith.cmpi slt, %ints, %ints : vector<4xi32>
    %less = arith.cmpi slt, %ints, %ints : vector<4xi32>
    // CHECK: %g = vector.gather %x[%i] [%offsets], %mask, %v : memref<?xf32>, vector<4xi64>, vector<4xi1>, vector<4xf32> into vector<4xf32>
    %g = vector.gather %x[%i] [%offsets], %mask, %v : memref<?xf32>, vector<4xi64>, vector<4xi1>, vector<4xf32> into vector<4xf32>
    // CHECK: %theirs = loom.exchange %ints distance 32 : vector<4xi32>
    %theirs = loom.exchange %ints distance 32 : vector<4xi32>
    // CHECK: %runs = loom.gather_runs %x[%i] [%ints] : memref<?xf32>, vector<4xi32> into vector<8xf32>
    %runs = loom.gather_runs %x[%i] [%ints] : memref<?xf32>, vector<4xi32> into vector<8xf32>
    // CHECK: %picked = loom.permute %v[%ints] group 4 : vector<4xf32>, vector<4xi32>
    %picked = loom.permute %v[%ints] group 4 : vector<4xf32>, vector<4xi32>
    // CHECK: %r = arith.remf %g, %v : vector<4xf32>
    %r = arith.remf %g, %v : vector<4xf32>
    // CHECK: %lanewise = arith.select %less, %r, %v : vector<4xi1>, vector<4xf32>
    %lanewise = arith.select %less, %r, %v : vector<4xi1>, vector<4xf32>
    // CHECK: %whole = arith.select %flag, %lanewise, %v : vector<4xf32>
    %whole = arith.select %flag, %lanewise, %v : vector<4xf32>
    // CHECK: vector.store %whole, %x[%i] : memref<?xf32>, vector<4xf32>
    vector.store %whole, %x[%i] : memref<?xf32>, vector<4xf32>
    // CHECK: scf.reduce
    scf.reduce
  // CHECK: } {torchloom.threaded}
  } {torchloom.threaded}
  // CHECK: return
  return
}
