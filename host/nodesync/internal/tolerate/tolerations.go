package tolerate

import (
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// autonomyKey is a Node's label, "true", and the annotation by which a pod opts out, "false".
	autonomyKey = "postern.io/autonomy"
	// secondsAnnotation holds how long a pod tolerated an unreachable node before the limit was lifted.
	secondsAnnotation = "postern.io/toleration-seconds"
)

// A podPatch is a merge patch.
type podPatch struct {
	Metadata struct {
		// The tolerations are replaced whole, so they must not have changed meanwhile.
		ResourceVersion string             `json:"resourceVersion"`
		Annotations     map[string]*string `json:"annotations"`
	} `json:"metadata"`
	Spec struct {
		Tolerations []corev1.Toleration `json:"tolerations,omitempty"`
	} `json:"spec"`
}

func coversUnreachable(t corev1.Toleration) bool {
	return (t.Key == "" || t.Key == corev1.TaintNodeUnreachable) && (t.Effect == "" || t.Effect == corev1.TaintEffectNoExecute) &&
		(t.Operator == corev1.TolerationOpExists || t.Value == "")
}

// mayStay is false for CoreDNS, which the whole cluster would lose, and a cut-off node does not use.
func mayStay(pod *corev1.Pod) bool {
	return pod.Annotations[autonomyKey] != "false" && (pod.Namespace != metav1.NamespaceSystem || pod.Labels["k8s-app"] != "kube-dns")
}

// patchFor lifts the time limit of a pod's toleration of an unreachable node, or puts
// it back. It returns nil if there is nothing to do. A node that is reachable but not ready still loses its pods.
func patchFor(pod *corev1.Pod, autonomous bool) *podPatch {
	if pod.DeletionTimestamp != nil || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
		return nil
	}
	tolerations := slices.Clone(pod.Spec.Tolerations)
	noted, lifted := pod.Annotations[secondsAnnotation]
	var note *string
	var limit *int64
	first := slices.IndexFunc(tolerations, coversUnreachable)
	switch stay := autonomous && mayStay(pod); {
	case stay && first < 0:
		note = new("0")
		tolerations = append(tolerations, corev1.Toleration{Key: corev1.TaintNodeUnreachable, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute})
	// Kubernetes goes by the first toleration that matches.
	case stay && tolerations[first].TolerationSeconds != nil:
		note = new(strconv.FormatInt(*tolerations[first].TolerationSeconds, 10))
		tolerations[first].TolerationSeconds = nil
	case !stay && lifted:
		if seconds, err := strconv.ParseInt(noted, 10, 64); err == nil {
			limit = &seconds
		}
		// Only such a toleration may have a limit.
		if first >= 0 && tolerations[first].Effect == corev1.TaintEffectNoExecute && tolerations[first].TolerationSeconds == nil {
			tolerations[first].TolerationSeconds = limit
		}
	default:
		return nil
	}
	var patch podPatch
	patch.Metadata.ResourceVersion, patch.Metadata.Annotations = pod.ResourceVersion, map[string]*string{secondsAnnotation: note}
	patch.Spec.Tolerations = tolerations
	return &patch
}
