"""What only scripts written for Apex's `DistributedFusedAdam` use."""
