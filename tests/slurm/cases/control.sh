## show job
held -J name -c2 --mem=100 -t 10 --comment hi; scontrol show job $J | sed -E 's/AllocNode:Sid=\S+//'
## show an array on one line
held -a 1-5%2 -n2 --mem-per-cpu=1G; scontrol -o show job $J | sed -E 's/AllocNode:Sid=\S+//'
## ways to name a job
held; for words in "job $J" "jobid=$J" "JobId $J" "job=$J"; do scontrol show $words | head -1; done
## show an unknown job
scontrol show job 69999
## show partition
scontrol show partition main | sed -E 's/mem=[^,]+//'; scontrol show partition nope
## show node
scontrol show node | grep -oE '\b(NodeName|CPUAlloc|CPUTot|AvailableFeatures|Gres|AllocMem|State|Partitions|AllocTRES|ThreadsPerCore)=\S*'; scontrol show node nope
## show config
scontrol show config | grep -E '^(KillWait|SelectType|JobRequeue|SchedulerType) '; scontrol show config | grep -cE '^(MaxArraySize|MinJobAge|ClusterName|SLURM_VERSION) +='
## show reservations and licences
scontrol show reservation; scontrol show lic
## host names
for list in 'n[01-03,7],gpu1' 'r[1-2]n[1-2]' 'n[9-11]' a,b 'n[1]'; do scontrol show hostnames "$list" | xargs; done
## host names from the environment
SLURM_JOB_NODELIST='n[1-2]' SLURM_NODELIST='n[1-2]' scontrol show hostname; scontrol show hostnames
## bad host names
scontrol show hostnames 'n[3-1]'; echo $?; scontrol show hostnames 'n[x]'
## host lists
scontrol show hostlist n1,n2,n3,m01,m02,x,n5; scontrol show hostlistsorted n3,n1,n2,a; scontrol show hostlist n9,n10,n011
## unknown words
scontrol nonsense; echo $?; scontrol show nonsense; echo $?; scontrol hold
## hold and release
submit -b 2037-01-01 --wrap true; scontrol uhold $J; squeue -h -o %r; scontrol release $J; squeue -h -o %t
## hold an unknown job
scontrol hold 69999; echo $?; scontrol release 69999; echo $?; scontrol requeue 69999
## requeue a waiting job
held; scontrol requeue $J
## update
held -t 5; scontrol update JobId=$J TimeLimit=1:00:00 JobName=new Comment=note; squeue -h -o '%l %j %k'
scontrol update job=$J timelimit=+30; squeue -h -o %l; scontrol update jobid=$J TimeLimit-=10; squeue -h -o %l; scontrol update job $J TimeLimit=UNLIMITED; squeue -h -o %l
## update more
held; A=$J; held -a 1-4; scontrol update JobId=$J ArrayTaskThrottle=2 Dependency=afterok:$A MinMemoryNode=200 Nice=7; squeue -h -j $J -o '%i %E %m %a %y'
## bad updates
held; scontrol update JobId=69999 TimeLimit=5; echo $?; scontrol update JobId=$J Nonsense=5; echo $?; scontrol update JobId=$J TimeLimit=1h; echo $?; scontrol update JobId=$J Partition=nope
## batch script
script 'echo hi'; submit -H job.sh; scontrol write batch_script $J -; scontrol write batch_script $J; cat slurm-*.sh
## cancel
held; A=$J; held; B=$J; held; C=$J; held; scancel $A $B,$C; squeue -h -o %i
## cancel tasks
held -a 1-9; scancel ${J}_3 "${J}_[5-7]"; squeue -h -o %i
## cancel by filters
held -J a; held -J b -A x; held -J c; scancel -n a; scancel -A x -t PENDING; scancel -t running -u root; squeue -h -o %j; scancel -p main; squeue -h
## cancel an unknown job
scancel 69999; echo $?; scancel -s USR1 69999; echo $?; scancel x
## cancel nothing
scancel
## cancel twice
held; scancel $J; scancel $J
## cancel with a bad signal or state
scancel -s NOPE 1; echo $?; scancel -t nope 1; echo $?; scancel -u nope
## share headings
sshare | head -2; sshare -l | head -2; sshare -P -o account,user,fairshare | head -1; sshare -p -o Account%5,RawU | head -1; sshare -o nope
