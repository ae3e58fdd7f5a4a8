//go:build !wasip1

package sdk

import "os"

func writeLog(_ Level, message string) { _, _ = os.Stderr.WriteString(message + "\n") }
