package main

import "github.com/postern-project/postern/host/datastore"

var checkEtcdArgs = datastore.CheckArgs
