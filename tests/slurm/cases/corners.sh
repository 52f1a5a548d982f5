## more times
each %l -t{1-0,0-1,00:00:30,1:0,100:00:00,INFINITE,0:0:0}
## more kinds of memory
each %m --mem={1g,4GB,1000MB,3000,100m} --mem-per-cpu={2G,500}
## node counts
held -N1 -n3; held --ntasks-per-node=2 -n2; held -N2 -n1; squeue -h -S i -o '%D %C'
## exclusive
submit --exclusive -o out --wrap 'echo $SLURM_CPUS_ON_NODE $SLURM_JOB_CPUS_PER_NODE $SLURM_TASKS_PER_NODE; srun echo x; srun -n4 echo y; echo >done; sleep 100'; await done; cat out; squeue -h -o '%C %h'
## overcommit
batch -O -n6 --wrap 'echo $SLURM_NTASKS; srun echo x | wc -l'
## a step with fewer or more tasks
batch -c4 --wrap 'srun echo a; srun -n2 -c2 printenv SLURM_CPUS_PER_TASK; srun -N1 -n1 -c1 printenv SLURM_NTASKS SLURM_NNODES SLURM_JOB_NUM_NODES'
## tasks on each node in a step
batch --ntasks-per-node=2 --wrap 'srun printenv SLURM_NTASKS SLURM_NTASKS_PER_NODE SLURM_STEP_TASKS_PER_NODE SLURM_GTIDS | sort; srun --ntasks=1 echo one'
## wide labels
batch -O -n11 --wrap 'srun -l echo x | sort -n | tail -2'
## labels on both streams
srun -n1 -l sh -c 'echo a; echo b >&2; printf c' 2>err; echo; cat err
## several tasks fail alike
srun -n3 sh -c 'exit 1'
## a step's file takes both streams
batch -n2 --wrap 'srun -o both sh -c "echo o; echo e >&2"; sort both; srun -n1 -o both echo again; cat both; srun -n1 --open-mode=append -o both echo more; cat both'
## a step's input from a file
echo text >in; srun -i in cat
## a command that cannot run
echo >data; srun ./data 2>/dev/null
## a relative command
printf '#!/bin/sh\necho mine\n' >tool; chmod +x tool; srun ./tool; srun tool
## a step's name and the list of steps
submit --wrap 'srun -J work sh -c "echo >up; exec sleep 100"'; await up; until squeue -s | grep -q work; do sleep 0.2; done; squeue -s -o '%i %j %P %u %N'
## variables of srun
SLURM_JOB_NAME=given SLURM_NTASKS=2 srun printenv SLURM_JOB_NAME
## a full signal
script 'trap "echo shell" USR1' "bash -c 'trap \"echo child; exit\" USR1; echo >up; while :; do sleep 0.1 & wait; done'" 'echo >done'
submit -o out job.sh; await up; scancel -f -s USR1 $J; await done; grep -E '^(shell|child)' out
## cancel sends TERM
script 'trap "echo term; exit 0" TERM' 'echo >up; sleep 100 & wait'; submit -o out job.sh; await up; scancel $J; reach $J CA; grep -x term out
## a cancelled job that was awaited
sbatch -W --parsable --wrap 'echo >up; exec sleep 100' >id & await up; await id; scancel $(cat id); wait $!
## hold by an administrator
submit -b now+1hour --wrap true; scontrol hold $J; squeue -h -o '%r %Q'; scontrol release $J; scontrol update JobId=$J StartTime=now; reach $J CD
## hold some tasks
submit -b now+1hour -a 1-4 --wrap true; scontrol uhold ${J}_2; squeue -h -r -S i -o '%i %r' | grep Held
## act on a job that has ended
submit -W --wrap true; scontrol hold $J; echo $?; scontrol update JobId=$J TimeLimit=5; echo $?; scancel $J; echo $?; scancel -s USR1 $J; echo $?; scancel -v $J 2>&1 | grep error
## act on a job that runs
submit -t 5 --wrap 'echo >up; exec sleep 100'; await up; scontrol release $J; echo $?; scontrol update JobId=$J TimeLimit=7; squeue -h -o %l
## kill a waiting job
held; scancel -s KILL $J; squeue -h
## show a running job
submit -t 5 --mem=10 -e err --wrap 'echo >up; exec sleep 100'; await up; scontrol show job $J | sed -E 's/(AllocNode:Sid|Priority|RunTime|TRES|Scheduler)=\S+//'
## show one task
held -a 1-3; scontrol show job ${J}_2 | head -1
## mail and keys
held --mail-type=END,FAIL --mail-user=a@example.org --wckey=key -t 10 --time-min=5 --tmp=0; scontrol show job $J | grep -oE '(Mail\w+|TimeMin)=\S+'
## no requeue shows
held --no-requeue; held --no-requeue --requeue; squeue -h -S i -O Requeue:2
## a deadline shows
held --deadline=2037-01-01T00:00 -t 5; squeue -h -O Deadline
## dependency on a task
held -a 1-2; A=$J; held -d afterany:${A}_1; squeue -h -j $J -o %E
## dependency that is met
submit -W --wrap true; submit -d afterok:$J -W -o out --wrap 'echo $SLURM_JOB_DEPENDENCY'; cat out
## dependency that has failed already
submit -W --wrap false; sbatch -H -d afterok:$J --wrap true
## after a start
submit -H --wrap 'exec sleep 100'; A=$J; submit -d after:$A -o out --wrap 'echo ran'; scontrol release $A; await out; cat out
## names with odd characters
held -J 'a b|c'; held -J 'é'; squeue -h -S i -o '%j'
## an interpreter with an argument
printf '#!/bin/sh -e\nfalse\necho no\n' >job.sh; batch job.sh
## a missing interpreter
printf '#!/nope\n' >job.sh; sbatch -W -Q job.sh
## umask
umask 027; batch --wrap umask
## one user's cancel by node
submit --wrap 'echo >up; exec sleep 100'; A=$J; await up; held; scancel -w $(sinfo -h -o %n); reach $A CA; squeue -h -o %t
## ping
scontrol ping
## an unknown state of a node
sinfo -t nope 2>&1 | head -1; exit ${PIPESTATUS[0]}
## sinfo on one line for each node
scontrol -o show nodes | wc -l; sinfo -h -N -O NodeHost:5,CPUs:3,Partition:6,StateCompact:5; sinfo -h -e -o '%D %c'; sinfo --summarize --noheader
