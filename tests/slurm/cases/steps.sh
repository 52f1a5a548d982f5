## alone
srun echo hi
## tasks with labels
srun -n3 -l sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_NTASKS' | sort
## environment of a step
srun -n1 -c2 env | grep -E '^SLURM_(STEP_?ID|STEP_N|STEP_T|N?TASKS|NPROCS|CPUS|JOB_(ID|NAME|CPUS|NUM|NODE)|NNODES|GTIDS|PROCID)' | grep -v PACK | sort
## exit code
srun sh -c 'exit 3'
## the highest code wins
srun -n3 sh -c 'exit $SLURM_PROCID' 2>&1 | sort; exit ${PIPESTATUS[0]}
## a signal
srun sh -c 'kill -9 $$'
## no such command
srun nonsense 2>/dev/null
## no command
srun; echo $?; srun --nonsense true
## refused
srun -p nope true; echo $?; srun --mem=900T true
## input goes to every task
echo text | srun -n2 cat; echo text | srun -n2 -i0 cat; echo text | srun -i none cat
## streams stay apart
srun sh -c 'echo out; echo err >&2' 2>err >out; grep . out err
## files for each task
srun -n2 -o 'o-%j-%s-%t' -e 'e-%J-%2t' sh -c 'echo $SLURM_PROCID; echo e >&2'; grep . *
## directory and export
A=1 B=1 srun -D /usr --export=B,C=3 /bin/sh -c 'pwd; echo "$A|$B|$C"'
## steps of a script
batch -n2 --wrap 'srun -l printenv SLURM_STEP_ID | sort; srun -n1 printenv SLURM_STEP_ID SLURM_NTASKS SLURM_STEP_NUM_TASKS'
## a failed task leaves the others alone
batch -n2 --wrap 'srun sh -c "[ \$SLURM_PROCID = 0 ] && exit 2; sleep 0.5; echo survived"; echo $?' | sort
## kill on bad exit
batch -n2 --wrap 'srun -K sh -c "[ \$SLURM_PROCID = 0 ] && exit 2; exec sleep 100" 2>/dev/null; echo $?'
## a step that is too big
batch --wrap 'srun -n3 true; echo $?; srun -N2 true; echo $?'
## steps side by side
batch -n2 --wrap 'for i in 1 2; do srun -n1 --exact sh -c "echo >$i; until [ -e 1 -a -e 2 ]; do sleep 0.1; done" & done; wait; echo met'
## overlapping steps
batch --wrap 'for i in 1 2; do srun --overlap sh -c "echo >$i; until [ -e 1 -a -e 2 ]; do sleep 0.1; done" & done; wait; echo met'
## the job id alone
batch -c2 --wrap 'id=$SLURM_JOB_ID; unset $(env | grep -o "^SLURM_[A-Z_0-9]*" | grep -v CONF); echo "echo \$SLURM_JOB_ID" | SLURM_JOB_ID=$id srun -n1 --cpu-bind=q --cpus-per-task=2 --nodes=1 sh -s 2>/dev/null'
## a step inherits the choice of export
A=1 batch --export=NONE --wrap "B=2; export B; PATH='$PATH'; srun /bin/sh -c 'echo \$A-\$B'; srun --export=ALL /bin/sh -c 'echo \$A-\$B'"
## a signal reaches only the steps
script 'trap "echo shell" USR1' "srun bash -c 'trap \"echo task; exit\" USR1; echo >up; while :; do sleep 0.1 & wait; done'" 'echo >done'
submit -o out job.sh; await up; scancel -s USR1 $J; await done; grep -E '^(shell|task)' out
## several programs
printf '0 echo first %%t\n1-2 echo rest %%t %%o\n' >conf; srun -n3 --multi-prog conf | sort
## allocation
salloc -n2 sh -c 'echo $SLURM_NTASKS $SLURM_JOB_NAME; srun printenv SLURM_PROCID | sort; exit 4'
## quiet allocation
salloc -Q true; salloc -p nope true
