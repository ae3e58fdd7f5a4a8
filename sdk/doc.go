// Package sdk is what a Postern policy is written on. A policy is a Go program
// that registers one function and is built as a WASM module:
//
//	func init() {
//		sdk.Register(func(r *sdk.Request) sdk.Decision {
//			if r.Port == 22 {
//				return sdk.Deny("no ssh from the control plane")
//			}
//			return sdk.Pass()
//		})
//	}
//
//	func main() {}
//
// Build it with
//
//	GOOS=wasip1 GOARCH=wasm go build -buildmode=c-shared
//
// and test it under plain go test with package sdktest. The function main never
// runs. A policy has no files, network or environment. The host runs several
// instances and may replace one at any time, so package variables are at most a
// cache.
package sdk
