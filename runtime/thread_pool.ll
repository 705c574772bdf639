; The thread pool: one per process, shared by all programs. It needs only pthreads, not Python.
;
; A worker joins a job by taking a seat, which is a decrement of the counter `@seats`. The caller
; opens the seats, works on the job itself, and closes them. It then waits only for the workers that
; took one, so a worker that is asleep or descheduled costs it nothing.
; After a job, workers spin briefly before they sleep, as the next loop usually follows at once.
; Each thread begins on its own share of the iterations and then helps with the others', so from
; one loop to the next it mostly meets data that is in its own cache.
; `@relax` is the processor's spin-wait hint, and is defined by whoever compiles this file.

@owner = internal global i32 0, align 64     ; the process whose thread is running a job, or 0
@worker_process = internal global i32 0      ; the process that the workers live in
@workers = internal global i64 0
@attributes = internal global ptr null       ; the pthread_attr_t of new workers, if any
@mutex = internal global [128 x i8] zeroinitializer, align 64
@wakeup = internal global [128 x i8] zeroinitializer, align 64

@task = internal global ptr null, align 64
@environment = internal global ptr null
@count = internal global i64 0
@chunk = internal global i64 0
@shares = internal global i64 0
@share_length = internal global i64 0

; For each share, on a cache line of its own: the first iteration that nobody has claimed.
@next = internal global [64 x [8 x i64]] zeroinitializer, align 64
@seats = internal global i64 0, align 64     ; a seat's number is its worker's thread number
@finished = internal global i64 0, align 64
@sleepers = internal global i64 0, align 64

; Calls task(environment, begin, end, thread) on ranges that cover 0 to count.
define void @torchloom_parallel_for(ptr %task, ptr %environment, i64 %count, i64 %threads) {
entry:
  %is_small = icmp sle i64 %threads, 1
  br i1 %is_small, label %alone, label %claim

claim:
  ; An owner other than this process is left over from before a fork, and counts as none.
  %process = call i32 @getpid()
  %previous = atomicrmw xchg ptr @owner, i32 %process acquire
  %is_busy = icmp eq i32 %previous, %process
  br i1 %is_busy, label %alone, label %publish

alone:
  call void %task(ptr %environment, i64 0, i64 %count, i64 0)
  ret void

publish:
  %helpers = sub i64 %threads, 1
  call void @hire(i32 %process, i64 %helpers)
  store ptr %task, ptr @task
  store ptr %environment, ptr @environment
  call void @divide(i64 %count, i64 %threads)
  store atomic i64 0, ptr @finished monotonic, align 8
  store atomic i64 %helpers, ptr @seats seq_cst, align 8
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %are_awake = icmp eq i64 %sleepers, 0
  br i1 %are_awake, label %work, label %wake

wake:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  br label %work

work:
  call void @drain(i64 0)
  %unused = atomicrmw xchg ptr @seats, i64 0 acq_rel
  %joined = sub i64 %helpers, %unused
  br label %wait

wait:
  %spins = phi i32 [0, %work], [%more, %spin], [0, %yield]
  %finished = load atomic i64, ptr @finished acquire, align 8
  %is_done = icmp eq i64 %finished, %joined
  br i1 %is_done, label %done, label %spin

spin:
  call void @relax()
  %more = add i32 %spins, 1
  %is_patient = icmp ult i32 %more, 1024
  br i1 %is_patient, label %wait, label %yield

yield:
  call i32 @sched_yield()
  br label %wait

done:
  store atomic i32 0, ptr @owner release, align 4
  ret void
}

define void @torchloom_set_worker_attributes(ptr %attributes) {
entry:
  store atomic ptr %attributes, ptr @attributes release, align 8
  ret void
}

; Starts workers until there are %wanted, or the system refuses. A forked child starts afresh.
define internal void @hire(i32 %process, i64 %wanted) {
entry:
  %thread = alloca ptr
  %worker_process = load i32, ptr @worker_process
  %is_same_process = icmp eq i32 %worker_process, %process
  br i1 %is_same_process, label %check, label %reset

reset:
  store i32 %process, ptr @worker_process
  store i64 0, ptr @workers
  store i64 0, ptr @seats
  store i64 0, ptr @sleepers
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  br label %check

check:
  %workers = load i64, ptr @workers
  %is_short = icmp slt i64 %workers, %wanted
  br i1 %is_short, label %start, label %done

start:
  %attributes = load atomic ptr, ptr @attributes acquire, align 8
  %error = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr @worker, ptr null)
  %has_started = icmp eq i32 %error, 0
  br i1 %has_started, label %started, label %done

started:
  %more = add i64 %workers, 1
  store i64 %more, ptr @workers
  br label %check

done:
  ret void
}

define internal void @divide(i64 %count, i64 %threads) {
entry:
  %shares = call i64 @llvm.smin.i64(i64 %threads, i64 64)
  %last = sub i64 %count, 1
  %short = udiv i64 %last, %shares
  %length = add i64 %short, 1
  %pieces = mul i64 %threads, 16
  %piece = udiv i64 %count, %pieces
  %chunk = call i64 @llvm.umax.i64(i64 %piece, i64 1)
  store i64 %count, ptr @count
  store i64 %chunk, ptr @chunk
  store i64 %shares, ptr @shares
  store i64 %length, ptr @share_length
  br label %reset

reset:
  %share = phi i64 [0, %entry], [%following, %reset]
  %next = getelementptr [8 x i64], ptr @next, i64 %share
  %start = mul i64 %share, %length
  store atomic i64 %start, ptr %next monotonic, align 8
  %following = add i64 %share, 1
  %is_left = icmp slt i64 %following, %shares
  br i1 %is_left, label %reset, label %done

done:
  ret void
}

; Claims chunks of the job until none is left in any share.
define internal void @drain(i64 %thread) {
entry:
  %task = load ptr, ptr @task
  %environment = load ptr, ptr @environment
  %count = load i64, ptr @count
  %chunk = load i64, ptr @chunk
  %shares = load i64, ptr @shares
  %length = load i64, ptr @share_length
  %all_seen = add i64 %thread, %shares
  br label %choose

choose:
  %turn = phi i64 [%thread, %entry], [%following, %move_on]
  %share = urem i64 %turn, %shares
  %next = getelementptr [8 x i64], ptr @next, i64 %share
  %start = mul i64 %share, %length
  %full = add i64 %start, %length
  %limit = call i64 @llvm.smin.i64(i64 %full, i64 %count)
  br label %claim

claim:
  %begin = atomicrmw add ptr %next, i64 %chunk monotonic
  %is_left = icmp slt i64 %begin, %limit
  br i1 %is_left, label %run, label %move_on

run:
  %beyond = add i64 %begin, %chunk
  %end = call i64 @llvm.smin.i64(i64 %beyond, i64 %limit)
  call void %task(ptr %environment, i64 %begin, i64 %end, i64 %thread)
  br label %claim

move_on:
  %following = add i64 %turn, 1
  %is_unseen = icmp slt i64 %following, %all_seen
  br i1 %is_unseen, label %choose, label %done

done:
  ret void
}

define internal ptr @worker(ptr %unused) {
entry:
  br label %look

look:
  %spins = phi i32 [0, %entry], [%spins, %take], [0, %work], [%more, %spin], [0, %awake]
  %seat = load atomic i64, ptr @seats monotonic, align 8
  %is_open = icmp sgt i64 %seat, 0
  br i1 %is_open, label %take, label %spin

take:
  %fewer = sub i64 %seat, 1
  %attempt = cmpxchg ptr @seats, i64 %seat, i64 %fewer acquire monotonic
  %is_seated = extractvalue {i64, i1} %attempt, 1
  br i1 %is_seated, label %work, label %look

work:
  call void @drain(i64 %seat)
  atomicrmw add ptr @finished, i64 1 release
  br label %look

spin:
  call void @relax()
  %more = add i32 %spins, 1
  %is_patient = icmp ult i32 %more, 8192
  br i1 %is_patient, label %look, label %sleep

sleep:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  %seats = load atomic i64, ptr @seats seq_cst, align 8
  %is_idle = icmp eq i64 %seats, 0
  br i1 %is_idle, label %block, label %awake

block:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %awake

awake:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %look
}

declare i32 @getpid()
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
