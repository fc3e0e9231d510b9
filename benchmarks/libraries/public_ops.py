"""Example calls of public ops: name -> (op, args)."""

import torch


def torchvision_ops() -> dict:
    from torchvision import ops
    from torchvision.transforms.v2 import functional

    image, features = torch.rand(2, 3, 9, 11), torch.randn(2, 8, 9, 11)
    boxes = torch.tensor([[0.0, 1, 5, 6], [1, 0.5, 7, 4], [2, 2, 4.5, 7], [0.5, 1, 5, 6.5], [3, 3, 8, 8]])
    # A constant, because its first column is an index that nothing checks.
    region = torch.tensor([[0.0, 0, 1, 5, 6]])
    convolution = torch.randn(2, 4, 6, 7), torch.randn(2, 18, 4, 5), torch.randn(3, 4, 3, 3), torch.randn(3)
    return {
        "nms": (ops.nms, (boxes, torch.rand(5), 0.4)),
        "roi_align": (lambda input: ops.roi_align(input, region.to(input.dtype), 2), (features,)),
        "roi_pool": (lambda input: ops.roi_pool(input, region.to(input.dtype), 2), (features,)),
        "ps_roi_align": (lambda input: ops.ps_roi_align(input, region.to(input.dtype), 2), (features,)),
        "ps_roi_pool": (lambda input: ops.ps_roi_pool(input, region.to(input.dtype), 2), (features,)),
        "deform_conv2d": (ops.deform_conv2d, convolution),
        "box_iou": (ops.box_iou, (boxes, boxes[:3] + 0.25)),
        "sigmoid_focal_loss": (ops.sigmoid_focal_loss, (torch.randn(4, 6), torch.rand(4, 6))),
        "resize": (functional.resize, (image, [5, 7])),
        "gaussian_blur": (functional.gaussian_blur, (image, [3, 3])),
        "adjust_sharpness": (functional.adjust_sharpness, (image, 1.5)),
        "equalize": (functional.equalize, ((image * 255).byte(),)),
        "rotate": (functional.rotate, (image, 30.0)),
        "normalize": (functional.normalize, (image, [0.5, 0.4, 0.3], [0.2, 0.3, 0.4])),
    }


def torchaudio_ops() -> dict:
    from torchaudio import functional

    wave = torch.randn(2, 3, 40) / 4
    a, b = torch.tensor([1.0, -0.4, 0.1]), torch.tensor([0.3, 0.2, 0.1])
    return {
        "lfilter": (lambda waveform: functional.lfilter(waveform, a.to(waveform), b.to(waveform)), (wave,)),
        "overdrive": (functional.overdrive, (wave,)),
        "phaser": (lambda waveform: functional.phaser(waveform, 2000), (wave[..., :12],)),
        "dcshift": (functional.dcshift, (wave, 0.2)),
        "resample": (functional.resample, (wave, 4, 3)),
        "compute_deltas": (functional.compute_deltas, (wave,)),
        "convolve": (functional.convolve, (wave, torch.randn(2, 3, 5))),
        "fftconvolve": (functional.fftconvolve, (wave, torch.randn(2, 3, 5))),
        "preemphasis": (functional.preemphasis, (wave,)),
        "sliding_window_cmn": (functional.sliding_window_cmn, (torch.randn(2, 3, 6, 4), 4, 2)),
    }


def kornia_ops() -> dict:
    from kornia import color, enhance, filters, geometry, losses, morphology

    image = torch.rand(2, 3, 8, 10)
    return {
        "filter2d": (filters.filter2d, (image, torch.randn(1, 3, 3))),
        "filter3d": (filters.filter3d, (torch.rand(2, 3, 4, 5, 6), torch.randn(1, 3, 3, 3))),
        "median_blur": (filters.median_blur, (image, 3)),
        "spatial_gradient": (filters.spatial_gradient, (image,)),
        "dilation": (morphology.dilation, (image, torch.ones(3, 3))),
        "rgb_to_hsv": (color.rgb_to_hsv, (image,)),
        "normalize": (enhance.normalize, (image, torch.rand(3), torch.rand(3) + 0.5)),
        "normalize_min_max": (enhance.normalize_min_max, (image,)),
        "spatial_softmax2d": (geometry.spatial_softmax2d, (image,)),
        "spatial_expectation2d": (geometry.spatial_expectation2d, (image,)),
        "transform_points": (geometry.transform_points, (torch.randn(2, 3, 3), torch.randn(2, 5, 2))),
        "total_variation": (losses.total_variation, (image,)),
        "kl_div_loss_2d": (losses.kl_div_loss_2d, (image, torch.rand(2, 3, 8, 10))),
    }


LIBRARIES = {"torchvision": torchvision_ops, "torchaudio": torchaudio_ops, "kornia": kornia_ops}
