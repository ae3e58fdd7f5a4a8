package app

import "github.com/postern-project/postern/host/app/internal/assembly"

var assemble = assembly.Assemble
