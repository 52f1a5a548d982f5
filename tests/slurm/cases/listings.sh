## empty queue
squeue; squeue -h; squeue -l; squeue --me; squeue --start
## default formats
held -J a-long-job-name -t 90; held -a 1-5%2; squeue; squeue -l; squeue --start
## every letter
held -J name -c2 --mem=100 -t 10 --comment hi -A lab -w "$(sinfo -h -o %n)"
squeue -o '%a|%A|%b|%B|%c|%C|%d|%D|%e|%E|%f|%F|%g|%G|%h|%H|%i|%I|%j|%J|%k|%K|%l|%L|%m|%M|%n|%N|%o|%O|%p|%P|%q|%Q|%r|%R|%S|%t|%T|%u|%U|%v|%V|%w|%W|%x|%X|%y|%Y|%z|%Z'
## all fields
held; squeue -o %all
## widths
held -J abcdef; squeue -o 'a%3j|%.3j|%10j|%.10j|%j text %%'; squeue -o '%.3u|%2T|%.4l'
## long names of fields
held -J name -n2; squeue -O JobID,Name,State; squeue -O 'jobid:8,name:.10,statecompact:3|,username:|,NumTasks:0'
## more long names
held -a 1-3 -t 5 -o %A.out; squeue -O 'JobArrayID:|,ArrayJobID:|,ArrayTaskID:|,BatchFlag:|,Deadline:|,EligibleTime:|,Requeue:|,RestartCnt:|,StdIn:|,TimeLeft:|,TimeUsed:|,WorkDir:|,cpus-per-task:|,exit_code:|,tres-per-node:|,tres-per-job:|,ReasonList:|,MaxCPUs:|,NTPerNode:|,Reservation:|'
## output files
held -o 'o-%j-%x' -e err; squeue -O 'StdOut:|,StdErr:'
## unknown fields
held; squeue -O nonsense,Name; echo $?; squeue -o '%j %1'; echo $?
## format from a variable
held; SQUEUE_FORMAT='%j %t' squeue; SQUEUE_FORMAT2=Name squeue
## time format from a variable
submit -b 2037-01-02T03:04:05 --wrap true; SLURM_TIME_FORMAT='%Y/%m' squeue -h -o %S
## tasks one by one
held -a 1-3; squeue -r -o '%i %K %F %A'; squeue -h -j ${J}_2 -o %i
## a long list of tasks
held -a "$(seq -s, 1 2 20),$(seq -s, 30 3 90),100"; squeue -h
## by name, account and user
held -J a -A x; held -J b; held -J c; squeue -h -n a,c -o %j; squeue -h -A x -o %j; squeue -h -u root -n b -o %j; squeue -h -u nobody; squeue -h -u 0 -n b -o %j
## unknown user
squeue -u nope 2>&1 | grep .
## by state
held; squeue -h -t pd -o %t; squeue -h -t RUNNING,cg; squeue -h --states=pending -o %t
## unknown state
squeue -t nope 2>&1 | grep .; exit ${PIPESTATUS[0]}
## by partition and node
held; squeue -h -p main -o %P; squeue -h -p nope; squeue -h -w "$(sinfo -h -o %n)"
## unknown ids
squeue -j 69998; echo $?; squeue -j 69998,69999; echo $?; squeue -j x
## ids
held -J a; A=$J; held -J b; held -J c; squeue -h -j $A,$J -o %j; squeue -h --job $J -o %j; squeue -h --jobs=$J -o %j; squeue -h -o %j -j$A
## sorting
held -J b -t 2; held -J a -t 10; held -J c -t 10; for keys in j -j -i l,-j -l,+j; do squeue -h -S $keys -o %j | xargs; done
## unknown option of squeue
squeue --nonsense; echo $?; squeue extra 2>&1 | head -1
## partitions
sinfo; sinfo -h; sinfo -s; sinfo -l; sinfo -o %P
## nodes
sinfo -N; sinfo -N -h -o '%N %c %t %f %G'; sinfo -Nl | cut -c1-51
## letters of sinfo
sinfo -o '%a|%A|%b|%B|%c|%C|%d|%D|%E|%f|%F|%g|%G|%h|%H|%I|%l|%L|%M|%n|%N|%p|%P|%r|%R|%s|%S|%t|%T|%u|%w|%X|%Y|%z|%Z'
## long names of sinfo
sinfo -O PartitionName,NodeList:6,CPUsState:.15,Gres:8,GresUsed:10,StateLong:8,AllocMem
## filters of sinfo
sinfo -h -p main -o %P; sinfo -p nope; sinfo -h -t idle -o %D; sinfo -t alloc; sinfo -h -n nope; sinfo -R; sinfo -d; sinfo -T
## a drained node
N=$(sinfo -h -o %n); scontrol update NodeName=$N State=DRAIN Reason='new disk'; sinfo; sinfo -h -R -o '%E|%N|%T'; scontrol show node $N | grep -o ' State=\S*'
scontrol update nodename=$N state=resume; until [ $(sinfo -h -o %t) = idle ]; do sleep 0.2; done
## draining needs a reason
scontrol update NodeName=$(sinfo -h -o %n) State=DRAIN
