# A job script, for `gradcli run -- bash configs/job.sh`.
export OMP_NUM_THREADS=1
python "$(dirname "$0")/models/train.py"
