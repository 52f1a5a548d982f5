## environment
batch -J name --wrap 'for v in JOB_ID JOBID JOB_NAME JOB_NODELIST NODELIST JOB_NUM_NODES NNODES JOB_PARTITION JOB_USER JOB_UID JOB_GID SUBMIT_DIR CPUS_ON_NODE JOB_CPUS_PER_NODE TASKS_PER_NODE PROCID LOCALID NODEID GTIDS NTASKS NPROCS NTASKS_PER_NODE CPUS_PER_TASK MEM_PER_NODE MEM_PER_CPU RESTART_COUNT ARRAY_JOB_ID STEP_ID JOB_ACCOUNT EXPORT_ENV; do echo $v=$(printenv SLURM_$v || echo unset); done; echo $SLURMD_NODENAME $ENVIRONMENT'
## environment of what was asked for
batch -n2 -c2 --mem=1G -A lab --wrap 'env | grep -E "^SLURM_(N?TASKS|NPROCS|CPUS|MEM|JOB_CPUS|JOB_ACC)" | sort'
## environment of tasks on each node
batch --ntasks-per-node=3 -N1 --mem-per-cpu=100 --wrap 'env | grep -E "^SLURM_(N?TASKS|NPROCS|CPUS|MEM|JOB_CPUS)" | sort'
## environment of an array
sbatch -W -Q -a 2-6:2 -o %a --wrap 'echo $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_MIN $SLURM_ARRAY_TASK_MAX $SLURM_ARRAY_TASK_STEP $SLURM_ARRAY_TASK_COUNT $SLURM_JOB_ID'; cat 2 4 6
## export
export A=1 B=1; for choice in ALL NONE A A,B=2 ALL,B=2 "C='x,y'"; do batch --export=$choice --wrap 'echo "$A|$B|$C|$SLURM_EXPORT_ENV|${HOME:+home}"'; done
## arguments
script 'printf "<%s>" "$@"; echo'; batch job.sh -t 'a b' ''
## the script is copied
script 'echo old'; submit -H -o out job.sh; script 'echo new'; scontrol release $J; await out; cat out
## default output
sbatch -W -Q --wrap 'echo out; echo err >&2'; sbatch -W -Q -a 1 --wrap 'echo task'; grep . slurm-*
## patterns
sbatch -W -Q -J name -o '%j-%x-%u-%N-%n-%t-%%-%7j-%J-%s-%A-%a-%z' --wrap true; ls
## patterns in an array
sbatch -W -Q -a 3-4 -o '%A_%3a' -e 'e%a' --wrap true; ls
## error apart
batch -e err --wrap 'echo out; echo err >&2'; echo; cat err
## open modes
echo old >out; batch --open-mode=append --wrap 'echo new'; batch --wrap 'echo newest'
## directory
mkdir sub; sbatch -W -Q -D sub -o out --wrap 'pwd; echo $SLURM_SUBMIT_DIR'; cat sub/out
## input
echo text >in; batch -i in --wrap cat
## exit code
batch --wrap 'exit 3'; echo $?; batch --wrap 'kill -9 $$'; echo $?; sbatch -W -Q -a 1-3 --wrap 'exit $((SLURM_ARRAY_TASK_ID == 2 ? 7 : 1))'
## ended jobs
submit -W -J ended --wrap true; A=$J; submit -W -J ended --wrap 'exit 3'; B=$J; submit -W -J ended --wrap 'kill -9 $$'; C=$J; held -J ended; scancel $J
squeue -h -j $A,$B,$C,$J -t all -S i -o '%i %t %T %r %R|%N'; squeue -h -j $A; for id in $A $B $C $J; do scontrol show job $id | grep -oE '(ExitCode|JobState|Reason)=\S+' | xargs; done
## running job
submit -J long -t 10 -c2 --wrap 'echo >up; exec sleep 100'; await up; squeue -o '%i %t %T %r %R %N %B %C %l %S %e'; sinfo; sinfo -o '%C %T'
## failed dependency
submit -H --wrap false; A=$J; submit -d afterok:$A --wrap true; B=$J; submit -d afterok:$A --kill-on-invalid-dep=yes --wrap true; C=$J
submit -d afternotok:$A -o out --wrap 'echo ran'; scontrol release $A; await out; reach $C CA; squeue -h -j $B -o '%t %r %E'
## corresponding tasks
submit -H -a 1-2 --wrap 'exit $((SLURM_ARRAY_TASK_ID - 1))'; A=$J; submit -a 1-2 -d aftercorr:$A -o out%a --wrap 'echo ran'
scontrol release $A; await out1; reach ${A}_2 F; reach ${J}_1 CD; squeue -h -r -j $J -o '%i %t'
## singleton
held -J same; submit -J same -d singleton --wrap true; squeue -h -j $J -o '%t %E'
## limit on running tasks
submit -a 1-4%1 --wrap 'echo >up; exec sleep 100'; await up; sleep 1; squeue -h -o '%i %t %r %K'
## signal to the shell
script 'trap "echo shell; exit" USR1' 'sleep 100 & echo >up; wait'; submit -o out job.sh; await up; scancel -b -s USR1 $J; await out; cat out
## requeue
submit -t 5 --wrap 'echo >up; exec sleep 100'; await up; scontrol requeuehold $J; reach $J PD; squeue -h -j $J -O State:9,RestartCnt:3
## no requeue
submit --no-requeue --wrap 'echo >up; exec sleep 100'; await up; scontrol requeue $J
## a job inherits nothing from the job that submits it
batch -c2 --wrap 'sbatch -W -Q -o inner --wrap "echo \$SLURM_CPUS_ON_NODE \$SLURM_JOB_ID"; echo $SLURM_JOB_ID; cat inner'
