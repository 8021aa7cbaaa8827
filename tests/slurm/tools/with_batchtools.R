library(batchtools)

registry <- makeRegistry(file.dir = "registry", seed = 1, conf.file = NA)
registry$cluster.functions <- makeClusterFunctionsSlurm("slurm-simple", scheduler.latency = 0.1, fs.latency = 5)
resources <- list(walltime = 600, memory = 1024, ncpus = 1)
work <- function(x) {
    if (x == 3) stop("three")
    if (x == 4) Sys.sleep(600)
    x^2
}
batchMap(work, x = 1:4)

# An array of three, of which one fails
submitJobs(data.frame(job.id = 1:3, chunk = 1), resources = c(resources, chunks.as.arrayjobs = TRUE))
stopifnot(!waitForJobs(1:3, sleep = 0.5))
stopifnot(identical(unlist(reduceResultsList(1:2)), c(1, 4)), identical(findErrors()$job.id, 3L))

# A job that is listed, and then cancelled
submitJobs(4, resources = resources)
stopifnot(identical(getJobStatus(4)$batch.id, "2"), 4 %in% findOnSystem()$job.id)
stopifnot(killJobs(4)$killed)
