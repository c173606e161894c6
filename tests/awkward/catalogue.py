"""Every awkward file. By default one has 96 frames of untagged BT.601 at 25 a second."""

from fractions import Fraction

import numpy as np

from tests.awkward.writers import (
    Case,
    edited,
    encoded,
    ffmpeg,
    joined,
    remuxed,
    repacked,
    with_clean_aperture,
    with_matrix,
    without_sync_table,
)


def h264(settings=""):
    """High profile, with a B-pyramid and a keyframe every 24 frames."""
    defaults = "keyint=24:scenecut=0:bframes=3:b-adapt=0:b-pyramid=normal:ref=3"
    return f"-c:v libx264 -preset veryfast -crf 20 -x264-params {defaults}:{settings}"


def hevc(settings):
    defaults = "log-level=error:pools=none:frame-threads=1:keyint=24:min-keyint=24:scenecut=0"
    return f"-c:v libx265 -preset ultrafast -crf 20 -x265-params {defaults}:b-adapt=0:{settings}"


def tagged(matrix):
    return f"-colorspace {matrix} -color_primaries {matrix} -color_trc {matrix}"


def tone(seconds):
    return f"-f lavfi -i sine=frequency=440:sample_rate=48000:duration={seconds}"


def hdr(transfer, settings=""):
    """White is at 203 nits, as BT.2408 has it."""
    source = "rin=pc:pin=bt709:tin=bt709"
    return encoded(
        f"{hevc(settings)} -colorspace bt2020nc -color_primaries bt2020 -color_trc {transfer}",
        filters=f"format=gbrp,zscale={source}:npl=203:agamma=0:p=bt2020:t={transfer}:m=bt2020nc:r=tv",
        pixel_format="yuv420p10le",
        hdr=True,
        **SHORT,
    )


def turned(stored, matrix, size=(192, 256)):
    return edited(encoded(H264, stored=stored, size=size, **SHORT), with_matrix(*matrix))


def still(options, pixel_format, **more):
    return encoded(options, pixel_format=pixel_format, numbers=[5], **ONE_WAY, **more)


def halves(options, second_options=None, second=None, first=None, **answers):
    return joined(
        encoded(options, numbers=range(48), **(first or {})),
        encoded(second_options or options, numbers=range(48, 96), **(second or {})),
        **answers,
    )


def flag(value):
    return lambda number, packet: setattr(packet, "is_keyframe", value or not number)


def in_decoding_order(number, packet):
    packet.pts = packet.dts = number * packet.duration


def from_share(share):
    """Start a transport stream at one of its 188-byte packets."""
    return lambda data: data[int(len(data) * share) // 188 * 188 :]


def from_packet(start):
    return lambda number, packet: number < start


def write_cover_art(path, fetch):
    cover = "-f lavfi -i color=orange:size=320x320:d=0.04 -map 0 -map 1 -c:v:0 copy -c:v:1 mjpeg"
    ffmpeg("-i", fetch(PLAIN), cover, "-disposition:v:1 attached_pic", path)


H264 = h264()
BASELINE = "-c:v libx264 -profile:v baseline -preset veryfast -crf 20 -g 24 -sc_threshold 0"
VP8 = "-c:v libvpx -b:v 300k -crf 10 -g 30 -cpu-used 8"
VP9 = "-c:v libvpx-vp9 -b:v 0 -crf 24 -g 30 -deadline realtime -cpu-used 8"
ALT_REF = "-deadline good -cpu-used 5 -auto-alt-ref 1 -lag-in-frames 16"
AV1 = "-c:v libaom-av1 -b:v 0 -crf 24 -g 30 -usage realtime -cpu-used 8"
MPEG2 = "-c:v mpeg2video -q:v 3 -g 15 -bf 2"
MPEG4 = "-c:v mpeg4 -q:v 3 -g 12"
GIF_PALETTE = "split[a][b];[a]palettegen[palette];[b][palette]paletteuse=dither=none"
AUDIO_FIRST = "-map 1:a -map 0:v -c:a aac -b:a 32k"
NTSC = Fraction(30000, 1001)
UNEVEN = ((32, 40), (32, 100), (32, 20))
PLAIN, PORTRAIT = "h264_moov_last.mp4", (256, 192)
SHORT, FEW = {"numbers": range(48)}, {"numbers": range(12)}
NO_B = {"thins": False}
ONE_WAY = {"seeks": False, "thins": False}


def comb(frame):
    """The second field of the scenery is of a later moment."""
    woven = frame.copy()
    woven[len(frame) // 2 + 1 :: 2] = np.roll(frame[len(frame) // 2 + 1 :: 2], 24, 1)
    return woven


def bordered(frame):
    return np.pad(frame, ((8, 40), (48, 16), (0, 0)), constant_values=128)


# fmt: off
INTACT: dict[str, Case] = {
    # Codecs and picture orders
    PLAIN: encoded(H264),
    "h264_moov_first.mp4": remuxed(PLAIN, "-movflags +faststart"),
    "h264_open_gop.mp4": encoded(h264("open-gop=1")),
    "h264_open_gop_no_pyramid.mp4": encoded(h264("open-gop=1:b-pyramid=none")),
    "h264_baseline.mp4": encoded(BASELINE, **NO_B),
    "h264_one_keyframe.mp4": encoded(h264("keyint=infinite"), seeks=False),
    "h264_all_intra.mp4": encoded(h264("keyint=1"), **SHORT),
    "h264_intra_refresh.mp4": encoded(h264("intra-refresh=1:bframes=0:ref=1"), **ONE_WAY),
    "h264_slices.mp4": encoded(h264("slices=4:aud=1:repeat-headers=1:cabac=0"), **SHORT),
    "hevc_closed_gop.mp4": encoded(hevc("open-gop=0") + " -tag:v hvc1"),
    "hevc_open_gop.mp4": encoded(hevc("open-gop=1")),
    "hevc_open_gop.mkv": remuxed("hevc_open_gop.mp4"),
    "hevc_temporal_layers.mp4": encoded(hevc("temporal-layers=1")),
    "hevc_radl.mp4": encoded(hevc("open-gop=0:radl=2:hash=1")),
    "vp8.webm": encoded(f"{VP8} -auto-alt-ref 0", **NO_B),
    "vp8_alt_ref.webm": encoded(f"{VP8} {ALT_REF}", two_pass=True, **NO_B),
    "vp9_alt_ref.webm": encoded(f"{VP9} {ALT_REF}", two_pass=True, **NO_B),
    "vp9.mp4": remuxed("vp9_alt_ref.webm", **NO_B),
    "av1.mp4": encoded(AV1, **SHORT, **NO_B),
    "mpeg4.avi": encoded(f"{MPEG4} -vtag XVID", **NO_B),
    "mpeg4_b_frames.avi": encoded(f"{MPEG4} -bf 2"),
    "xvid_packed_b_frames.avi": encoded("-c:v libxvid -vtag XVID -q:v 3 -g 12 -bf 2",
                                        lost_by_encoder=2),
    "mjpeg.avi": encoded("-c:v mjpeg -q:v 4", pixel_format="yuvj422p", full_range=True, **SHORT),
    "mpeg1.mpg": encoded("-c:v mpeg1video -q:v 3 -g 15 -bf 2"),
    "mpeg2.ts": encoded(MPEG2),
    "mpeg2.mpg": remuxed("mpeg2.ts", "-f vob"),
    "animation.gif": encoded("", filters=GIF_PALETTE, pixel_format="pal8", **FEW, **ONE_WAY),
    "prores.mov": encoded("-c:v prores -profile:v 1", pixel_format="yuv422p10le", **FEW),
    "ffv1.mkv": encoded("-c:v ffv1 -level 3 -g 6", numbers=range(24), **NO_B),
    "wmv2.wmv": encoded("-c:v wmv2 -q:v 3 -g 12", **SHORT, **ONE_WAY),
    "msmpeg4.avi": encoded("-c:v msmpeg4 -q:v 3 -g 12", **SHORT, **NO_B),
    "sorenson.flv": encoded("-c:v flv -q:v 3 -g 12", **SHORT, **NO_B),
    "theora.ogv": encoded("-c:v libtheora -q:v 8 -g 12", **SHORT, **ONE_WAY),
    "raw_yuv.y4m": encoded("", **FEW),
    "raw_yuyv.avi": encoded("-c:v rawvideo", pixel_format="yuyv422", **FEW),
    "raw_bgr.avi": encoded("-c:v rawvideo -flipped_raw_rgb 1", pixel_format="bgr24",
                           stored=np.flipud, **FEW),
    "still.png": still("", "rgb24"),
    "still_16_bit.png": still("", "rgba64be"),
    "still.jpg": still("-q:v 2", "yuvj420p", full_range=True),
    # Containers
    "h264.mkv": remuxed(PLAIN),
    "h264_fragmented.mp4": remuxed(PLAIN, "-movflags frag_keyframe+empty_moov+default_base_moof"),
    "h264.mov": remuxed(PLAIN),
    "h264.avi": encoded(H264),
    "h264_baseline.avi": encoded(BASELINE, **NO_B),
    "latin1_title.avi": remuxed("mpeg4.avi", "-metadata title=caf\udce9", **NO_B),
    "h264.ts": remuxed(PLAIN),
    "h264.m2ts": remuxed(PLAIN),
    "hevc.ts": remuxed("hevc_open_gop.mp4"),
    "h264.flv": remuxed(PLAIN),
    "vp8_live.webm": remuxed("vp8.webm", "-live 1", **NO_B),
    "annex_b.h264": remuxed(PLAIN),
    "annex_b.hevc": remuxed("hevc_open_gop.mp4"),
    "really_webm.mp4": edited("vp9_alt_ref.webm", **NO_B),
    "audio_first.mp4": remuxed(PLAIN, f"{tone(3.84)} {AUDIO_FIRST}"),
    "audio_longer.mkv": remuxed(PLAIN, f"{tone(5.84)} {AUDIO_FIRST}"),
    "cover_art.mp4": Case(write=write_cover_art),
    # Flags and timestamps that lie
    "no_sync_table.mp4": edited(PLAIN, without_sync_table),
    "no_sync_table_vp9.mp4": edited("vp9.mp4", without_sync_table, **NO_B),
    "no_sync_table_av1.mp4": edited("av1.mp4", without_sync_table, **SHORT, **NO_B),
    "all_flagged_key.mkv": repacked("hevc_open_gop.mp4", flag(True)),
    "all_flagged_key.avi": repacked("msmpeg4.avi", flag(True), **SHORT, **NO_B),
    "none_flagged_key.mkv": repacked(PLAIN, flag(False)),
    "none_flagged_key.avi": repacked("msmpeg4.avi", flag(False), **SHORT, **NO_B),
    "decoding_order_times.mp4": repacked(PLAIN, in_decoding_order),
    "decoding_order_times_hevc.mkv": repacked("hevc_closed_gop.mp4", in_decoding_order),
    # Timing
    "fps_15.mp4": encoded(H264, fps=15, **SHORT),
    "fps_29.97.mp4": encoded(H264, fps=NTSC),
    "fps_29.97.mkv": remuxed("fps_29.97.mp4", fps=NTSC),
    "fps_60.mp4": encoded(H264, fps=60, **SHORT),
    "variable_rate.mp4": encoded(H264, pace=UNEVEN),
    "variable_rate.webm": encoded(VP9, pace=UNEVEN, **NO_B),
    "starts_at_10s.mp4": remuxed(PLAIN, "-output_ts_offset 10"),
    "starts_at_10s.mkv": remuxed(PLAIN, "-output_ts_offset 10"),
    "clock_wraps.ts": remuxed(PLAIN, "-output_ts_offset 95441"),
    "one_frame.mp4": encoded(H264, numbers=[0], **ONE_WAY),
    "five_frames.mp4": encoded(H264, numbers=range(5), seeks=False),
    "hard_cuts.mp4": encoded(H264, numbers=range(120), cuts=(29, 55, 101)),
    # Cut or joined with no re-encoding. Frame 35 is at 1.4 s, and the keyframe before it is 24.
    "cut_edit_list.mp4": remuxed(PLAIN, before="-ss 1.4", numbers=range(35, 96)),
    "cut_open_gop.mp4": remuxed("h264_open_gop.mp4", before="-ss 1.4", numbers=range(35, 96)),
    "cut_open_gop_hevc.mp4": remuxed("hevc_open_gop.mp4", before="-ss 1.4", numbers=range(35, 96)),
    "cut_both_ends.mp4": remuxed(PLAIN, "-t 1.5", "-ss 1.4", numbers=[*range(35, 73), 74, 76]),
    "cut_from_keyframe.mp4": remuxed(PLAIN, "-avoid_negative_ts make_zero", "-ss 1.4",
                                     numbers=range(24, 96)),
    "mid_gop_h264.ts": edited("h264.ts", from_share(0.17), numbers=range(24, 96)),
    "mid_gop_hevc.ts": edited("hevc.ts", from_share(0.17), numbers=range(24, 96)),
    "mid_gop_mpeg2.ts": edited("mpeg2.ts", from_share(0.08), numbers=range(15, 96)),
    "mid_gop_mpeg4.avi": repacked("mpeg4.avi", from_packet(5), numbers=range(12, 96), **NO_B),
    "mid_gop_h264.mkv": repacked(PLAIN, from_packet(9), numbers=range(24, 96)),
    "mid_gop_vp9.webm": repacked("vp9.mp4", from_packet(9), numbers=range(30, 96), **NO_B),
    "stops_in_mid_picture.ts": edited(encoded(BASELINE, numbers=range(48), lost_by_encoder=1,
                                              **NO_B), lambda data: data[: -188 * 3]),
    "clock_jumps_back.ts": halves(H264, raw=True),
    "clock_jumps_ahead.ts": halves(H264, f"{H264} -output_ts_offset 5000", raw=True),
    "clock_jumps_back_mpeg2.ts": halves(MPEG2, raw=True),
    "size_changes.ts": halves(BASELINE, second={"size": (288, 384)}, **NO_B),
    "size_changes.webm": halves(VP9, second={"size": (288, 384)}, **NO_B),
    "colour_changes.ts": halves(f"{H264} {tagged('smpte170m')}", f"{H264} {tagged('bt709')}",
                                {"matrix": "bt709", "full_range": True}),
    "colour_changes.webm": halves(f"{VP9} {tagged('smpte170m')}", f"{VP9} {tagged('bt709')}",
                                  {"matrix": "bt709"}, **NO_B),
    "colour_tags_end.ts": halves(f"{H264} {tagged('bt709')}", f"{H264} {tagged('smpte170m')}",
                                 first={"matrix": "bt709"}),
    # Geometry
    "rotated_90.mp4": turned(lambda f: np.rot90(f, -1), (0, -1, 1, 0), PORTRAIT),
    "rotated_180.mp4": turned(lambda f: np.rot90(f, 2), (-1, 0, 0, -1)),
    "rotated_270.mov": turned(np.rot90, (0, 1, -1, 0), PORTRAIT),
    "mirrored.mp4": turned(np.fliplr, (-1, 0, 0, 1)),
    "mirrored_vertically.mp4": turned(np.flipud, (1, 0, 0, -1)),
    "transposed.mp4": turned(lambda f: f.swapaxes(0, 1), (0, 1, 1, 0), PORTRAIT),
    "transverse.mp4": turned(lambda f: f[::-1, ::-1].swapaxes(0, 1), (0, -1, -1, 0), PORTRAIT),
    "rotated_vp9.mp4": edited(encoded(VP9, stored=np.rot90, size=PORTRAIT, **SHORT, **NO_B),
                              with_matrix(0, 1, -1, 0)),
    "wide_pixels.mp4": encoded(H264, pixel_aspect=Fraction(4, 3), **SHORT),
    "wide_pixels_in_container.mkv": remuxed(PLAIN, "-aspect 2", pixel_aspect=Fraction(3, 2)),
    "cropped_by_container.mp4": edited(encoded(H264, stored=bordered, **SHORT),
                                       with_clean_aperture(192, 256, -16, 16)),
    "size_262x198.mp4": encoded(H264, size=(198, 262)),
    "size_262x198.avi": encoded(H264, size=(198, 262), **SHORT),
    "size_262x198_cqm.mkv": encoded(h264("repeat-headers=1:cqm=jvt"), size=(198, 262), **SHORT),
    "size_262x198.webm": encoded(VP9, size=(198, 262), **SHORT, **NO_B),
    "size_262x198_hevc.mp4": encoded(hevc("open-gop=0"), size=(198, 262), **SHORT),
    "size_263x199.webm": encoded(VP9, size=(199, 263), **SHORT, **NO_B),
    "size_263x199.mp4": encoded(H264, size=(199, 263), pixel_format="yuv444p", **SHORT),
    "size_32x32.mp4": encoded(h264("qp=4"), size=(32, 32), pixel_format="yuv444p", **SHORT),
    "cropped_top_left.mp4": encoded(h264("crop-rect=4,2,0,0"), size=(206, 268), **SHORT,
                                    stored=lambda f: np.pad(f, ((2, 0), (4, 0), (0, 0)))),
    # Interlacing
    "interlaced_mpeg2.mpg": encoded(f"{MPEG2} -flags +ildct+ilme -top 1", stored=comb, **SHORT),
    "interlaced_h264.mp4": encoded(h264("tff=1"), stored=comb, **SHORT, **NO_B),
    "interlaced_dv.avi": encoded("-c:v dvvideo", stored=comb, size=(480, 720), fps=NTSC,
                                 pixel_format="yuv411p", pixel_aspect=Fraction(8, 9), **FEW),
    # Pixel formats and colour
    "h264_10_bit.mp4": encoded(H264, pixel_format="yuv420p10le", **SHORT),
    "hevc_10_bit.mp4": encoded(f"{hevc('open-gop=0')} {tagged('bt709')}", matrix="bt709",
                               pixel_format="yuv420p10le", **SHORT),
    "vp9_444.webm": encoded(VP9, pixel_format="yuv444p", **SHORT, **NO_B),
    "h264_422.mp4": encoded(H264, pixel_format="yuv422p", **SHORT),
    "h264_444.mp4": encoded(H264, pixel_format="yuv444p", **SHORT),
    "h264_rgb.mp4": encoded(H264.replace("libx264", "libx264rgb"), pixel_format="rgb24", **SHORT),
    "h264_grey.mp4": encoded(H264, pixel_format="gray", full_range=True, grey=True, **SHORT),
    "bt601.mp4": encoded(f"{H264} {tagged('smpte170m')}", **SHORT),
    "bt709.mp4": encoded(f"{H264} {tagged('bt709')}", matrix="bt709", **SHORT),
    "bt2020.mp4": encoded(f"{H264} -colorspace bt2020nc", matrix="bt2020", **SHORT),
    "bt601_full_range.mp4": encoded(f"{H264} {tagged('smpte170m')}", full_range=True, **SHORT),
    "bt709_full_range.mp4": encoded(f"{H264} {tagged('bt709')}", matrix="bt709", full_range=True,
                                    **SHORT),
    "bt709.webm": encoded(f"{VP9} {tagged('bt709')}", matrix="bt709", **SHORT, **NO_B),
    "full_range.webm": encoded(f"{VP9} {tagged('smpte170m')}", full_range=True, **SHORT, **NO_B),
    "bt709_in_container.mkv": remuxed("bt709.mp4", "-bsf:v h264_metadata=matrix_coefficients=2:"
                                      "colour_primaries=2:transfer_characteristics=2", **SHORT),
    "bt709_in_container.mp4": remuxed("bt709_in_container.mkv", tagged("bt709"), **SHORT),
    "bt709_in_container.webm": remuxed("bt709.webm", "-bsf:v vp9_metadata=color_space=unknown",
                                       **SHORT, **NO_B),
    "bt709_in_container_ffv1.mkv": encoded(f"-c:v ffv1 -g 1 {tagged('bt709')}", matrix="bt709",
                                           full_range=True, **FEW),
    "hdr_pq.mp4": hdr("smpte2084"),
    "hdr_hlg.mp4": hdr("arib-std-b67"),
    "alpha.webm": encoded(VP9, pixel_format="yuva420p", **SHORT, **NO_B),
    "alpha_prores.mov": encoded("-c:v prores -profile:v 4", pixel_format="yuva444p10le", **FEW),
    "alpha_qtrle.mov": encoded("-c:v qtrle -g 4", pixel_format="argb", **FEW, **ONE_WAY),
    # Names
    "name with spaces.mp4": edited(PLAIN),
    "name_caf\u00e9_ni\u00f1o.mp4": edited(PLAIN),
    "name_\u89c6\u9891_\u52d5\u753b_\uc601\uc0c1.mp4": edited(PLAIN),
    "name_#1.mp4": edited(PLAIN),
    "name_100%_%03d_%20.mp4": edited(PLAIN),
    "name-12:30.mp4": edited(PLAIN),
    "NAME_UPPER_CASE.MP4": edited(PLAIN),
}
# fmt: on


def stopped_early(data):
    return data[: len(data) * 6 // 10]


def lost_sector(data):
    at = len(data) * 45 // 100
    return data[:at] + bytes(512) + data[at + 512 :]


ERROR_PAGE = b"<!DOCTYPE html>\n<html><body><h1>Not Found</h1></body></html>\n"

BROKEN: dict[str, Case] = {
    "broken_truncated_moov_first.mp4": edited("h264_moov_first.mp4", stopped_early),
    "broken_truncated_moov_last.mp4": edited(PLAIN, stopped_early),
    "broken_truncated.mkv": edited("h264.mkv", stopped_early),
    "broken_damaged_middle.mp4": edited("h264_moov_first.mp4", lost_sector),
    "broken_empty.mp4": Case(write=lambda path, fetch: path.write_bytes(b"")),
    "broken_error_page.mp4": Case(write=lambda path, fetch: path.write_bytes(ERROR_PAGE)),
    "broken_audio_only.mp4": Case(write=lambda path, fetch: ffmpeg(tone(3), "-c:a aac", path)),
}
